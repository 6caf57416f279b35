"""Training, converting and quantising the peers."""

import itertools
import tempfile
from pathlib import Path

import nncf
import numpy as np
import onnx
import openvino as ov
import torch
from onnxruntime.quantization import quantize_dynamic

from benchmarks.cpu_peers import lacks_vnni, normalised_in_place
from benchmarks.frontier import conv_peers, dinov2_peer
from benchmarks.frontier.data import LabelledSet
from benchmarks.frontier.peers import DYNAMIC_INT8, FAMILIES, Peer, core, session_of
from fcnkit.core.files import SCRATCH, atomic_write, write_bytes

CALIBRATION_IMAGES = 32


def save(model: ov.Model, path: Path) -> None:
    """The `.xml` appears last, so where it exists the weights beside it are whole."""
    draft = path.with_stem("draft")
    path.parent.mkdir(parents=True, exist_ok=True)
    ov.save_model(model, draft, compress_to_fp16=False)
    for suffix in (".bin", ".xml"):
        draft.with_suffix(suffix).replace(path.with_suffix(suffix))


def converted(family: str, data: LabelledSet) -> ov.Model:
    network = dinov2_peer.Tokens() if family == "dinov2" else conv_peers.trained(family, data)
    example = torch.zeros(1, 3, 224, 448)
    return ov.convert_model(network.eval(), example_input=example, input=[1, 3, -1, -1])


def quantised(family: str, data: LabelledSet) -> ov.Model:
    """Calibrated on `train` images at each of the family's resolutions."""
    peers = [Peer(family, scale, "fp32") for scale in FAMILIES[family].scales]
    places = np.linspace(0, len(data.train) - 1, CALIBRATION_IMAGES, dtype=int)
    images = [
        normalised_in_place(peer.shrunk(data.train[place][0])[None])
        for place, peer in zip(places, itertools.cycle(peers))
    ]
    return nncf.quantize(
        core().read_model(peers[0].graph_file(data)),
        nncf.Dataset(images),
        subset_size=len(images),
        preset=nncf.QuantizationPreset.MIXED,
        model_type=nncf.ModelType.TRANSFORMER if family == "dinov2" else None,
    )


def dynamic_dinov2() -> bytes:
    """With 8-bit weights, and activations that ONNX Runtime quantises as it runs."""
    with tempfile.TemporaryDirectory() as folder:
        floats, integers = Path(folder, "float.onnx"), Path(folder, "int8.onnx")
        torch.onnx.export(
            dinov2_peer.TokensOfBytes().eval(),
            (torch.zeros(1, 224, 448, 3, dtype=torch.uint8),),
            floats,
            input_names=["image"],
            output_names=["tokens"],
            dynamic_axes={"image": {1: "height", 2: "width"}, "tokens": [2, 3]},
            opset_version=20,  # the first with Gelu
            dynamo=False,
        )
        quantize_dynamic(floats, integers, ["MatMul"], per_channel=True, reduce_range=lacks_vnni())
        return integers.read_bytes()


def make_graph(peer: Peer, data: LabelledSet) -> None:
    path = peer.graph_file(data)
    if path.exists():
        return
    if peer.precision == DYNAMIC_INT8:
        write_bytes(path, dynamic_dinov2(), SCRATCH)
    elif peer.precision == "int8":
        make_graph(peer._replace(precision="fp32"), data)
        save(quantised(peer.family, data), path)
    else:
        save(converted(peer.family, data), path)


def fit_linear_layer(peer: Peer, data: LabelledSet) -> None:
    """One layer serves every precision. It is fitted to INT8's tokens, which cost least."""
    peer = peer._replace(precision=DYNAMIC_INT8)
    make_graph(peer, data)
    session = session_of(onnx.load(peer.graph_file(data)), None)
    pixels = dinov2_peer.sampled_pixels(
        lambda image: session.run(None, {"image": peer.shrunk(image)[None]})[0], data.train
    )
    layer = dinov2_peer.fit_linear(*pixels, len(data.classes))
    with atomic_write(peer.linear_file(data), SCRATCH) as file:
        np.savez(file, **layer)


def prepare(peer: Peer, data: LabelledSet) -> None:
    """Make whatever is absent of the files that a peer runs from."""
    make_graph(peer, data)
    if peer.family == "dinov2" and not peer.linear_file(data).exists():
        fit_linear_layer(peer, data)
