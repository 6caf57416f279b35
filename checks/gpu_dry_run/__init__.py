"""`make gpu-dry-run`: the real onnxruntime-gpu and cuda-bindings, over the simulated GPU."""
