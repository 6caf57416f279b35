"""Tables and pictures for people. Nothing here imports torch."""
