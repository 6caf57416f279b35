"""`tune`: the fastest model for this machine within a budget of accuracy."""
