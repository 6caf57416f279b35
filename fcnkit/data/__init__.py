"""Finds image and mask pairs, and decodes masks. Nothing here imports torch."""
