"""The graph of a file for one camera: resizing, the network, and a mask of the frame's size.

Other runtimes run all of it. Our engines have faster code for both ends, so they take the network
back out, which they may do only if the ends are still as they were written.
"""

import hashlib
import json
from typing import Any, NamedTuple

from onnx import ModelProto, TensorProto

from fcnkit.core.errors import InputError
from fcnkit.core.sizes import Size
from fcnkit.core.spec import ModelSpec
from fcnkit.core.tiling import Span, margin_of, spans, tile_for
from fcnkit.runtime.graph.edit import IMAGE, MASK, Writer, assemble, rewired, sides, tensor_info
from fcnkit.runtime.graph.head import Head, head_dtype, write_head
from fcnkit.runtime.graph.resizing import (
    write_enlarged_mask,
    write_joined_tiles,
    write_mask_from_scores,
    write_resize_and_pad,
    write_tiles,
)

_PREFIX = "camera"


class Seams(NamedTuple):
    """Where the network meets the two ends."""

    image: str  # the padded image that it reads
    shape: list[int | str]  # that it takes by itself
    result: str  # its coarse scores; or, with no stride, its class ids as floats
    stride: int | None
    last_node: str  # an engine knows a head by its nodes, names included
    sha256: str  # of the ends


def with_camera_ends(
    network: ModelProto, spec: ModelSpec, head: Head | None
) -> tuple[ModelProto, Seams]:
    assert spec.input_size
    size, nodes = Size(*spec.input_size), network.graph.node
    run_size, ends = spec.scaling.run_size(size), Writer(_PREFIX)
    image, tiles = write_resize_and_pad(ends, IMAGE, size, spec), _tiles(spec, run_size)
    if tiles:
        image = write_tiles(ends, image, *tiles)
    if any(IMAGE in node.input and node.op_type != "Cast" for node in nodes):
        image = ends.op("Cast", image, to=TensorProto.UINT8)  # the `cpu` form of INT8 reads bytes
    front, last = len(ends.nodes), next(node for node in nodes if MASK in node.output)
    if head and head.kernel is None and not tiles:
        result, stride = head.scores, head.stride
        labels = write_mask_from_scores(ends, result, stride, run_size, size)
    else:
        result, stride = last.input[0], None
        joined = write_joined_tiles(ends, result, *tiles) if tiles else result
        labels = write_enlarged_mask(ends, joined, run_size, size)
    ends.op("Cast", labels, to=TensorProto.UINT8, output=MASK)
    inner = rewired((node for node in nodes if MASK not in node.output), {IMAGE: image})
    camera = assemble(
        network,
        [*ends.nodes[:front], *inner, *ends.nodes[front:]],
        ends.constants,
        inputs=[tensor_info(IMAGE, TensorProto.UINT8, [1, *size, 3])],
        outputs=[tensor_info(MASK, TensorProto.UINT8, [1, *size])],
    )
    shape = sides(network.graph.input[0])
    return camera, Seams(image, shape, result, stride, last.name, _hash_of_ends(camera, spec))


def without_camera_ends(camera: ModelProto, spec: ModelSpec, stored: Any) -> ModelProto:
    """The graph that `with_camera_ends` was given. A damaged file raises a built-in error."""
    seams = Seams(**stored)
    if not spec.input_size or seams.sha256 != _hash_of_ends(camera, spec):
        raise ValueError("its resizing is not what its spec says")
    if seams.stride:
        dtype = head_dtype(seams.result)
        head = write_head(Head(seams.result, len(spec.classes), seams.stride, dtype=dtype))
    else:
        head = Writer("head")
        head.op("Cast", seams.result, to=TensorProto.UINT8, output=MASK)
        head.nodes[0].name = seams.last_node
    inner = (node for node in camera.graph.node if not _is_in_ends(node))
    return assemble(
        camera,
        [*rewired(inner, {seams.image: IMAGE}), *head.nodes],
        head.constants,
        inputs=[tensor_info(IMAGE, TensorProto.UINT8, seams.shape)],
        outputs=[tensor_info(MASK, TensorProto.UINT8, seams.shape[:3])],
    )


def _tiles(spec: ModelSpec, size: Size) -> list[list[Span]]:
    """Down and across, as `Segmenter` would cut them; none if the image runs whole."""
    if not (tile := tile_for(spec, size)):
        return []
    if spec.fixed_batch:
        raise InputError(
            f"an image of {size} runs as a batch of tiles, and this graph takes only one image; "
            "give a smaller --input-size, or export the graph with a dynamic batch"
        )
    return [spans(*axis, margin_of(spec)) for axis in zip(size, tile, strict=True)]


def _is_in_ends(part: Any) -> bool:
    return part.name.startswith(f"{_PREFIX}/")


def _hash_of_ends(camera: ModelProto, spec: ModelSpec) -> str:
    """With what they were made from, so that an edited spec shows too."""
    assert spec.input_size
    run_size = spec.scaling.run_size(Size(*spec.input_size))
    made_from = [spec.input_size, run_size, spec.padding, spec.resample, tile_for(spec, run_size)]
    digest = hashlib.sha256(json.dumps(made_from).encode())
    for part in filter(_is_in_ends, (*camera.graph.node, *camera.graph.initializer)):
        digest.update(part.SerializeToString())
    return digest.hexdigest()
