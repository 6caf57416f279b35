"""INT8: calibration, and the Q/DQ nodes that each target wants. Nothing here imports torch."""
