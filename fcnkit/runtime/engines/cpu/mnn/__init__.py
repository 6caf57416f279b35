"""The `mnn` engine."""
