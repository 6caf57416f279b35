"""The runtime's resizing, padding and enlarging as standard ONNX operators, for one frame size.

Runtimes copy whole rows quickly and single values slowly. So only rows are gathered, and a tensor
is transposed to work on its columns. All is in float: TensorRT allows uint8 only at the ends.
"""

from functools import partial, reduce
from itertools import pairwise, product
from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnx import TensorProto

from fcnkit.core.images.arrays import Floats
from fcnkit.core.images.resize import PILLOW_FILTERS, filter_weights
from fcnkit.core.sizes import Size, round_up
from fcnkit.core.spec import ModelSpec
from fcnkit.core.tiling import Span
from fcnkit.runtime.graph.edit import Writer
from fcnkit.runtime.score_mask import Indices, neighbours

_ROUNDING = 0.5 + 2**-11  # so that a half rounds up, whatever error its sum has


def write_resize_and_pad(graph: Writer, frame: str, size: Size, spec: ModelSpec) -> str:
    """From uint8 [1, H, W, 3], what `resize_and_pad` gives, as floats."""
    run_size = spec.scaling.run_size(size)
    (height, width), padded = run_size, run_size.padded()
    rows = _reshape(graph, _as_floats(graph, frame), size.height, -1)
    if run_size != size:
        rows = _resized(graph, rows, size, run_size, spec.resample)
    margins = ((1, (height, padded.width - width)), (0, (padded.height - height, padded.width)))
    for axis, margin in margins:
        if min(margin):
            colour = _floats(graph, np.tile(spec.padding, margin))
            rows = graph.op("Concat", rows, colour, axis=axis)
    return _reshape(graph, rows, 1, *padded, 3)


def write_tiles(graph: Writer, image: str, down: list[Span], across: list[Span]) -> str:
    """A padded image as a batch of its tiles, row after row."""
    tiles = [
        graph.slice(image, [y.start, x.start], [round_up(y.stop), round_up(x.stop)], [1, 2])
        for (y, _), (x, _) in product(down, across)
    ]
    return graph.op("Concat", *tiles, axis=0)


def write_joined_tiles(graph: Writer, labels: str, down: list[Span], across: list[Span]) -> str:
    """[1, h, w] from the part of each tile's class ids that is kept."""
    kept = [
        graph.slice(labels, [place, y.start, x.start], [place + 1, y.stop, x.stop], [0, 1, 2])
        for place, (y, x) in enumerate((y.inner, x.inner) for y, x in product(down, across))
    ]
    firsts = range(0, len(kept), len(across))
    rows = [graph.op("Concat", *kept[first : first + len(across)], axis=2) for first in firsts]
    return graph.op("Concat", *rows, axis=1)


def write_mask_from_scores(
    graph: Writer, scores: str, stride: int, run_size: Size, size: Size
) -> str:
    """From [1, C, h, w] scores, what `mask_from_scores` gives, as floats.

    A segment has room for three classes: each end's winner, and the winner where those two cross.
    """
    rows, columns = (side // stride for side in run_size.padded())
    above, far = neighbours(rows, stride, run_size.height, size.height)
    grid = graph.op("Squeeze", _as_floats(graph, scores), graph.constant([0]))
    grid = graph.op("Transpose", grid, perm=[2, 1, 0])
    rises = graph.op("Sub", _gather(graph, grid, _next(rows), axis=1), grid)
    risen = graph.op("Mul", _gather(graph, rises, above, axis=1), _floats(graph, far[:, None]))
    left = graph.op("Add", _gather(graph, grid, above, axis=1), risen)  # [column, row, class]
    right = _gather(graph, left, _next(columns))

    def crossings(*labels: str) -> list[str]:
        """Where each class overtakes the one before it."""
        chosen, leads = graph.op("Concat", *labels, axis=2), []
        for end in (left, right):
            theirs = graph.op("GatherElements", end, chosen, axis=2)
            theirs = graph.op("Transpose", theirs, perm=[2, 0, 1])
            each = [_gather(graph, theirs, place) for place in range(len(labels))]
            leads.append([graph.op("Sub", *pair) for pair in pairwise(each)])
        return [_crossing(graph, *pair) for pair in zip(*leads, strict=True)]

    first = graph.op("ArgMax", left, axis=2)
    last = _gather(graph, first, _next(columns))
    share = graph.op("Unsqueeze", *crossings(first, last), graph.constant([2]))
    between = graph.op("Add", left, graph.op("Mul", graph.op("Sub", right, left), share))
    winners = first, graph.op("ArgMax", between, axis=2), last
    early, late = crossings(*winners)
    labels = [_reshape(graph, _as_floats(graph, each), columns, -1) for each in winners]
    pixels = neighbours(columns, stride, run_size.width, size.width)
    return _write_runs(graph, labels, [early, graph.op("Max", early, late)], *pixels)


def write_enlarged_mask(graph: Writer, labels: str, run_size: Size, size: Size) -> str:
    """From padded [1, h, w] class ids as floats, what `enlarge_mask` gives."""
    labels = graph.slice(labels, [0, 0], list(run_size), [1, 2])
    if run_size == size:
        return labels
    labels = _reshape(graph, labels, *run_size)
    above, far = neighbours(run_size.height, 1, run_size.height, size.height)
    below, is_lower = _next(run_size.height)[above], far > 0.5
    nearer, further = (
        graph.op("Transpose", _gather(graph, labels, np.where(each, below, above)))
        for each in (is_lower, ~is_lower)
    )
    weight = np.minimum(far, 1 - far) / np.maximum(far, 1 - far)  # the nearer row's is 1

    last, last_further = (_gather(graph, each, _next(run_size.width)) for each in (nearer, further))

    def same(*pair: str) -> str:
        return _as_floats(graph, graph.op("Equal", *pair))

    def lead(own: str, rival: str, voter: str) -> str:
        votes = graph.op("Sub", same(voter, own), same(voter, rival))
        return graph.op("Add", graph.op("Mul", votes, _floats(graph, weight)), _floats(graph, 1))

    at_right = graph.op("Neg", lead(last, nearer, last_further))
    share = _crossing(graph, lead(nearer, last, further), at_right)
    # A third class wins the middle of a segment only if it holds both ends of the further row.
    repeats = graph.op("Max", same(further, nearer), same(further, last), same(nearer, last))
    is_third = graph.op("Relu", graph.op("Sub", same(further, last_further), repeats))
    reach = graph.op("Mul", is_third, _floats(graph, np.maximum(weight - 0.5, 0)))
    shares = [graph.op("Sub", share, reach), graph.op("Add", share, reach)]
    pixels = neighbours(run_size.width, 1, run_size.width, size.width)
    return _write_runs(graph, [nearer, further, last], shares, *pixels)


def _resized(graph: Writer, rows: str, old: Size, new: Size, resample: str | None) -> str:
    """[H, 3 * W] bytes as floats, to the new size."""

    def down(rows: str) -> str:
        return _weighted_rows(graph, rows, *filter_weights(old.height, new.height, resample))

    def across(rows: str) -> str:
        places, weights = filter_weights(old.width, new.width, resample)
        of_bytes = (3 * places[..., None] + np.arange(3)).reshape(len(places), -1)
        columns = _weighted_rows(graph, graph.op("Transpose", rows), of_bytes, weights.repeat(3, 1))
        return graph.op("Transpose", columns)

    def rounded(rows: str) -> str:
        rows = graph.op("Floor", graph.op("Add", rows, _floats(graph, _ROUNDING)))
        return graph.op("Clip", rows, _floats(graph, 0), _floats(graph, 255))  # bicubic overshoots

    if resample in PILLOW_FILTERS:
        return rounded(down(rounded(across(rows))))
    return rounded(across(down(rows)))


def _crossing(graph: Writer, at_left: str, at_right: str) -> str:
    """The share of a segment at which a lead falls to zero. A class has none over itself."""
    fall = graph.op("Add", graph.op("Sub", at_left, at_right), _floats(graph, 1e-7))
    return graph.op("Div", at_left, fall)


def _write_runs(
    graph: Writer, labels: list[str], shares: list[str], segments: Indices, far: Floats
) -> str:
    """[1, H, W] from each [segment, row]'s classes, and the rising shares at which they change."""
    mask, place = _gather(graph, labels[0], segments), _floats(graph, far[:, None])
    for (old, new), share in zip(pairwise(labels), shares, strict=True):
        is_past = _as_floats(graph, graph.op("Less", _gather(graph, share, segments), place))
        change = _gather(graph, graph.op("Sub", new, old), segments)
        mask = graph.op("Add", mask, graph.op("Mul", is_past, change))
    return graph.op("Unsqueeze", graph.op("Transpose", mask), graph.constant([0]))


def _weighted_rows(graph: Writer, rows: str, places: Indices, weights: NDArray[Any]) -> str:
    """`places` and `weights` are [tap, new row]."""
    terms = [_gather(graph, rows, each) for each in places]
    add = partial(graph.op, "Add")
    if np.ptp(weights) == 0:  # a box
        return graph.op("Mul", reduce(add, terms), _floats(graph, weights[0, 0]))
    pairs = zip(terms, (_floats(graph, each[:, None]) for each in weights), strict=True)
    return reduce(add, (graph.op("Mul", *pair) for pair in pairs))


def _next(count: int) -> Indices:
    return np.minimum(np.arange(count) + 1, count - 1)


def _gather(graph: Writer, tensor: str, places: Indices | int, axis: int = 0) -> str:
    return graph.op("Gather", tensor, graph.constant(places, np.int32), axis=axis)


def _reshape(graph: Writer, tensor: str, *shape: int) -> str:
    return graph.op("Reshape", tensor, graph.constant(shape))


def _as_floats(graph: Writer, tensor: str) -> str:
    return graph.op("Cast", tensor, to=TensorProto.FLOAT)


def _floats(graph: Writer, value: Any) -> str:
    return graph.constant(value, np.float32)
