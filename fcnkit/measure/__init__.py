"""Metrics, parity and latency of anything that maps an image to a mask. No torch here."""
