"""Making probes from the weights alone: noise shows one class, and a user's photo must not travel
in the model file."""
