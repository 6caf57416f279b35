"""`tune`: the best model for this machine within a budget of time, or of accuracy."""
