"""What a model is exported from: a PyTorch module, or someone else's ONNX graph."""
