"""The one stand-in for a missing GPU, for the tests and for `make gpu-dry-run`.

The real cuda-bindings and the real ONNX Runtime call stub libraries (`stubs.py`), which hand each
call to Python (`driver.py`, `libraries.py`). That shows what is called, and in what order. It
proves nothing about a device's arithmetic or speed.
"""
