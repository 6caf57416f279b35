"""The `cpu` engine."""
