"""Reading and rewriting ONNX graphs with the `onnx` package alone, so that a device can."""
