"""The engines that run on a CPU, `cpu` and `openvino`, and the lanes and head that they share."""
