"""What a device needs. Nothing here imports torch."""
