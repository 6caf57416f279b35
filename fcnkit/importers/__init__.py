"""Models that other programs saved, and what the user must state about them."""
