"""What people write without fcnkit, each at its best: built for one shape, in fp16."""

import copy
from collections.abc import Callable

import numpy as np
import torch
from onnx import ModelProto, TensorProto

from fcnkit.core.images.arrays import Pixels, normalisation, pad, pad_into
from fcnkit.core.sizes import Size
from fcnkit.models import Checkpoint
from fcnkit.runtime.engines.cuda import PROVIDER, cuda_library
from fcnkit.runtime.engines.tensorrt.library import find_tensorrt
from fcnkit.runtime.graph.edit import LOGITS, MASK, Writer, assemble, tensor_info
from fcnkit.runtime.graph.head import write_argmax
from fcnkit.runtime.model_file import ModelFile

Script = Callable[[Pixels], np.ndarray]
Launch = Callable[[], object]


def on_tensorrt(graph: ModelProto, source: torch.Tensor, target: torch.Tensor) -> Launch:
    trt = find_tensorrt()
    api, name = trt.api, graph.graph.input[0].name
    builder = api.Builder(trt.logger)
    network = builder.create_network(1 << int(api.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
    parser = api.OnnxParser(network, trt.logger)
    trt.check(parser.parse(graph.SerializeToString()), "parse")
    network.get_input(0).shape = tuple(source.shape)
    config = builder.create_builder_config()
    if trt.is_rtx:
        config.set_flag(api.BuilderFlag.REQUIRE_USER_ALLOCATION)
        config.num_compute_capabilities = 1
        config.set_compute_capability(api.ComputeCapability.CURRENT, 0)
    plan = trt.check(builder.build_serialized_network(network, config), "build")
    engine = trt.check(api.Runtime(trt.logger).deserialize_cuda_engine(plan), "load")
    context = trt.check(engine.create_execution_context(), "make a context")
    context.set_tensor_address(name, source.data_ptr())
    context.set_tensor_address(graph.graph.output[0].name, target.data_ptr())
    stream = torch.cuda.current_stream().cuda_stream
    return lambda: trt.check(context.execute_async_v3(stream), "run")


def on_onnxruntime(graph: ModelProto, source: torch.Tensor, target: torch.Tensor) -> Launch:
    library = cuda_library()
    options, run_options = library.SessionOptions(), library.RunOptions()
    options.intra_op_num_threads = 1
    run_options.add_run_config_entry("disable_synchronize_execution_providers", "1")
    stream = str(torch.cuda.current_stream().cuda_stream)
    provider = (PROVIDER, {"user_compute_stream": stream, "prefer_nhwc": 1})
    session = library.InferenceSession(graph.SerializeToString(), options, [provider])
    if session.get_providers()[0] != PROVIDER:
        raise RuntimeError("ONNX Runtime fell back to the CPU; the race is void")
    binding = session.io_binding()
    for bind, end, tensor in (
        (binding.bind_input, graph.graph.input[0], source),
        (binding.bind_output, graph.graph.output[0], target),
    ):
        dtype = np.dtype(str(tensor.dtype).removeprefix("torch."))
        bind(end.name, "cuda", 0, dtype, tuple(tensor.shape), tensor.data_ptr())
    return lambda: session.run_with_iobinding(binding, run_options)


LIBRARIES = {"trt": on_tensorrt, "cuda": on_onnxruntime}


def as_cuda_graph(launch: Launch) -> Launch:
    for _ in range(3):
        launch()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=torch.cuda.current_stream(), capture_error_mode="relaxed"):
        launch()
    return lambda: (launch, graph.replay())  # the graph uses memory that `launch` owns


def stock(library: str, raw: ModelFile, size: Size) -> Script:
    """Normalise in NumPy, upload floats, download every score, argmax in NumPy."""
    source = torch.empty((1, 3, *size.padded()), device="cuda")
    target = torch.empty((1, len(raw.spec.classes), *size.padded()), device="cuda")
    launch, scores = LIBRARIES[library](raw.onnx, source, target), torch.empty(target.shape)
    mean, std = np.float32(raw.spec.mean), np.float32(raw.spec.std)

    def segment(image: Pixels) -> np.ndarray:
        floats = (pad(image[None], raw.spec.padding).astype(np.float32) / 255 - mean) / std
        source.copy_(torch.from_numpy(np.ascontiguousarray(floats.transpose(0, 3, 1, 2))))
        launch()
        return scores.copy_(target).numpy().argmax(1)[0, : size.height, : size.width]

    return segment


def careful(library: str, raw: ModelFile, size: Size) -> Script:
    """Argmax in the graph, pinned buffers, a CUDA graph, and in-place normalisation on the host."""
    tail = Writer("argmax")
    # Skip the cast of the scores to fp32, which only a caller that reads them needs.
    scores = next(node.input[0] for node in raw.onnx.graph.node if LOGITS in node.output)
    tail.op("Cast", write_argmax(tail, scores, axis=1), to=TensorProto.UINT8, output=MASK)
    outputs = [tensor_info(MASK, TensorProto.UINT8, [None] * 3)]
    graph = assemble(raw.onnx, [*raw.onnx.graph.node, *tail.nodes], outputs=outputs)
    source = torch.empty((1, 3, *size.padded()), device="cuda")
    target = torch.empty((1, *size.padded()), dtype=torch.uint8, device="cuda")
    launch = as_cuda_graph(LIBRARIES[library](graph, source, target))
    pinned, round_trip = _pinned_round_trip(source, target, launch, size)
    offset, scale = normalisation(raw.spec)

    def segment(image: Pixels) -> np.ndarray:
        pinned[:] = pad(image[None], raw.spec.padding).transpose(0, 3, 1, 2)
        np.subtract(pinned, offset, out=pinned)
        np.multiply(pinned, scale, out=pinned)
        return round_trip()

    return segment


def compiled_pytorch(checkpoint: Checkpoint, size: Size) -> Script:
    """torch.compile with frozen weights, in a CUDA graph: bytes up, mask down, pinned buffers."""
    model = copy.deepcopy(checkpoint.model).to(
        "cuda", torch.half, memory_format=torch.channels_last
    )
    offset, scale = (
        torch.from_numpy(each).cuda().half() for each in normalisation(checkpoint.spec)
    )
    source = torch.zeros((1, *size.padded(), 3), dtype=torch.uint8, device="cuda")
    target = torch.empty((1, *size.padded()), dtype=torch.uint8, device="cuda")

    @torch.compile(dynamic=False, options={"freezing": True})
    def masks(images: torch.Tensor) -> torch.Tensor:
        return model((images.permute(0, 3, 1, 2).half() - offset) * scale).argmax(1).byte()

    with torch.no_grad(), torch.backends.cudnn.flags(enabled=True, benchmark=True):
        launch = as_cuda_graph(lambda: target.copy_(masks(source)))
    pinned, round_trip = _pinned_round_trip(source, target, launch, size)

    def segment(image: Pixels) -> np.ndarray:
        pad_into(pinned, image[None], checkpoint.spec.padding)
        return round_trip()

    return segment


def _pinned_round_trip(
    source: torch.Tensor, target: torch.Tensor, launch: Launch, size: Size
) -> tuple[np.ndarray, Callable[[], np.ndarray]]:
    """A pinned array to fill, and the call that turns it into a mask that the caller owns."""
    up, down = source.cpu().pin_memory(), target.cpu().pin_memory()
    stream, mask = torch.cuda.current_stream(), down.numpy()[0, : size.height, : size.width]

    def round_trip() -> np.ndarray:
        source.copy_(up, non_blocking=True)
        launch()
        down.copy_(target, non_blocking=True)
        stream.synchronize()
        return mask.copy()

    return up.numpy(), round_trip
