"""The GPU hot path that the `trt` and `cuda` engines share, on cuda-bindings."""
