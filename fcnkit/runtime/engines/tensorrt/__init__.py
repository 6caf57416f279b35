"""Building, storing and caching TensorRT engines: one path for TensorRT 10, 11 and RTX."""
