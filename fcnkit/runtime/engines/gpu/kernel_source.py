"""The GPU kernels, in Python. `make kernels` compiles them to `kernels.ptx`, which a device loads.

Nothing imports this file. Each thread has one column, and the grid's third axis is the image of a
batch. Every number is float32 or an integer, since most GPUs are slow in float64.
"""

import hashlib
import re
from pathlib import Path

from numba import cuda, float32, int32, types, uint8, uint32

OLDEST_GPU = (6, 0)  # the driver translates the PTX for any later one
VOID = 255
STEPS = 16  # of a bilinear weight, as in core/images/resize.py
ZERO, HALF, ONE = float32(0), float32(0.5), float32(1)


@cuda.jit(device=True, inline=True)
def _position() -> tuple[int, int]:
    return (
        cuda.blockIdx.y * cuda.blockDim.y + cuda.threadIdx.y,
        cuda.blockIdx.x * cuda.blockDim.x + cuda.threadIdx.x,
    )


@cuda.jit(device=True, inline=True)
def _better(best: tuple[float, int], score: float, label: int) -> tuple[float, int]:
    """A tie stays with the earlier class, as in PyTorch."""
    return (score, int32(label)) if score > best[0] else best


def head(
    scores: list[float], masks: list[int], classes: int, rows: int, columns: int, shift: int
) -> None:
    """Bilinear upsampling by 2**shift (`align_corners=False`) and argmax, NxCxhxw to NxHxW.

    Moved by half a stride, the image falls into cells that each lie between four scores. A thread
    takes four rows of one cell, which share those scores. A score that is not finite gives VOID.
    """
    group, x = _position()
    stride = 1 << shift
    half, count, step = stride >> 1, min(stride, 4), ONE / float32(stride)
    height, width, moved_y, moved_x = rows << shift, columns << shift, group * count, x + half
    if x >= width or moved_y >= height + half:
        return
    row, column = moved_y >> shift, moved_x >> shift
    top, bottom = max(row - 1, 0) * columns, min(row, rows - 1) * columns
    left, right = max(column - 1, 0), min(column, columns - 1)
    across = (float32(moved_x & (stride - 1)) + HALF) * step
    down = (float32(moved_y & (stride - 1)) + HALF) * step

    first = second = third = fourth = (float32(-3e38), int32(0))
    poison = ZERO  # becomes NaN
    for label in range(classes):
        plane = (cuda.blockIdx.z * classes + label) * rows * columns
        upper, lower = scores[plane + top + left], scores[plane + bottom + left]
        upper += (scores[plane + top + right] - upper) * across
        lower += (scores[plane + bottom + right] - lower) * across
        rise = lower - upper
        poison += rise * ZERO
        first = _better(first, upper + rise * down, label)
        second = _better(second, upper + rise * (down + step), label)
        third = _better(third, upper + rise * (down + float32(2) * step), label)
        fourth = _better(fourth, upper + rise * (down + float32(3) * step), label)

    y = moved_y - half
    start = (cuda.blockIdx.z * height + y) * width + x
    sound = poison == ZERO
    if y >= 0:
        masks[start] = first[1] if sound else VOID
    if 0 <= y + 1 < height:
        masks[start + width] = second[1] if sound else VOID
    if count == 4 and 0 <= y + 2 < height:
        masks[start + 2 * width] = third[1] if sound else VOID
    if count == 4 and 0 <= y + 3 < height:
        masks[start + 3 * width] = fourth[1] if sound else VOID


@cuda.jit(device=True, inline=True)
def _pad(image: list[int], target: int, colour: int) -> None:
    """`colour` holds the padding's three bytes, the first channel's lowest."""
    image[target], image[target + 1], image[target + 2] = colour, colour >> 8, colour >> 16


@cuda.jit(device=True, inline=True)
def _taps(index: int, old: int, new: int, box: int) -> tuple[int, int, int, int, int]:
    """As `taps`: the first old pixel, how many, the first's weight, each other's, and their sum."""
    centre = (2 * index + 1) * old
    if box:
        first = max(centre - (box - 1) * new, 0) // (2 * new)
        return int32(min(first, old - box)), int32(box), int32(1), int32(1), int32(box)
    place = min(max(STEPS * (centre - new) + new, 0) // (2 * new), STEPS * (old - 1))
    first = min(place // STEPS, old - 2)
    far = place - STEPS * first
    return int32(first), int32(2), int32(STEPS - far), int32(far), int32(STEPS)


def resize_and_pad(
    frame: list[int], image: list[int], pitch: int, frame_height: int, frame_width: int,
    height: int, width: int, padded_height: int, padded_width: int, colour: int,
    box_height: int, box_width: int,
) -> None:  # fmt: skip
    """As `resize_into`. An axis whose box is 0 is interpolated."""
    y, x = _position()
    if y >= padded_height or x >= padded_width:
        return
    target = 3 * (y * padded_width + x)
    if y >= height or x >= width:
        _pad(image, target, colour)
        return
    top, rows, top_weight, row_weight, down = _taps(y, frame_height, height, box_height)
    left, columns, left_weight, column_weight, across = _taps(x, frame_width, width, box_width)
    total = uint32(down * across)
    red = green = blue = uint32(total >> 1)
    for row in range(rows):
        for column in range(columns):
            weight = (row_weight if row else top_weight) * (
                column_weight if column else left_weight
            )
            source = (top + row) * pitch + 3 * (left + column)
            red = uint32(red + weight * frame[source])
            green = uint32(green + weight * frame[source + 1])
            blue = uint32(blue + weight * frame[source + 2])
    image[target], image[target + 1], image[target + 2] = (
        red // total,
        green // total,
        blue // total,
    )


@cuda.jit(device=True, inline=True)
def _window(index: int, old: int, new: int) -> tuple[int, int, float, float]:
    """The old pixels under a new one's triangle filter; its centre, and 1 over its radius."""
    scale = float32(old) / float32(new)
    centre, radius = (float32(index) + HALF) * scale, scale if scale > ONE else ONE
    start, stop = int32(centre - radius + HALF), int32(centre + radius + HALF)
    return max(start, 0), min(stop, old), centre - HALF, ONE / radius


@cuda.jit(device=True, inline=True)
def _weight(index: int, centre: float, slope: float) -> float:
    weight = ONE - abs(float32(index) - centre) * slope
    return weight if weight > ZERO else ZERO


@cuda.jit(device=True, inline=True)
def _level(total: float, weights: float) -> float:
    return float32(int32(total / weights + HALF))


def resize_as_pillow(
    frame: list[int], image: list[int], pitch: int, frame_height: int, frame_width: int,
    height: int, width: int, padded_height: int, padded_width: int, colour: int,
) -> None:  # fmt: skip
    """Pillow's bilinear resize, which filters along the rows, rounds, and then filters down."""
    y, x = _position()
    if y >= padded_height or x >= padded_width:
        return
    target = 3 * (y * padded_width + x)
    if y >= height or x >= width:
        _pad(image, target, colour)
        return
    top, bottom, centre_y, slope_y = _window(y, frame_height, height)
    left, right, centre_x, slope_x = _window(x, frame_width, width)
    red = green = blue = weights = ZERO
    for row in range(top, bottom):
        row_red = row_green = row_blue = row_weights = ZERO
        for column in range(left, right):
            weight, source = _weight(column, centre_x, slope_x), row * pitch + 3 * column
            row_red += weight * float32(frame[source])
            row_green += weight * float32(frame[source + 1])
            row_blue += weight * float32(frame[source + 2])
            row_weights += weight
        weight = _weight(row, centre_y, slope_y)
        red += weight * _level(row_red, row_weights)
        green += weight * _level(row_green, row_weights)
        blue += weight * _level(row_blue, row_weights)
        weights += weight
    image[target] = int32(_level(red, weights))
    image[target + 1] = int32(_level(green, weights))
    image[target + 2] = int32(_level(blue, weights))


@cuda.jit(device=True, inline=True)
def _neighbours(index: int, old: int, new: int) -> tuple[int, int, float]:
    """The two old pixels around a new one, and the second's weight."""
    place = float32((2 * index + 1) * old + new) / float32(2 * new)
    cell = int32(place)
    return max(cell - 1, 0), min(cell, old - 1), place - float32(cell)


@cuda.jit(device=True, inline=True)
def _support(label: int, labels: tuple[int, ...], weights: tuple[float, ...]) -> float:
    return (
        (weights[0] if labels[0] == label else ZERO)
        + (weights[1] if labels[1] == label else ZERO)
        + (weights[2] if labels[2] == label else ZERO)
        + (weights[3] if labels[3] == label else ZERO)
    )


def enlarge(
    small: list[int], mask: list[int], pitch: int, rows: int, columns: int, height: int, width: int
) -> None:
    """As `enlarge_mask`: the class with most bilinear weight among a pixel's four neighbours."""
    y, x = _position()
    if y >= height or x >= width:
        return
    top, bottom, down = _neighbours(y, rows, height)
    left, right, across = _neighbours(x, columns, width)
    top, bottom, up, back = top * pitch, bottom * pitch, ONE - down, ONE - across
    labels = small[top + left], small[top + right], small[bottom + left], small[bottom + right]
    weights = up * back, up * across, down * back, down * across
    best = _support(labels[0], labels, weights), int32(labels[0])
    best = _better(best, _support(labels[1], labels, weights), labels[1])
    best = _better(best, _support(labels[2], labels, weights), labels[2])
    best = _better(best, _support(labels[3], labels, weights), labels[3])
    mask[y * width + x] = best[1]


@cuda.jit(device=True, inline=True)
def _between(index: int, run: int, new: int, stride: int, count: int) -> tuple[int, int, float]:
    """The two of `count` coarse scores around a new pixel, and the second's weight."""
    place = (float32(index) + HALF) * float32(run) / float32(new * stride) + HALF
    cell = int32(place)
    return max(cell - 1, 0), min(cell, count - 1), place - float32(cell)


def enlarge_by_scores(
    small: list[int], mask: list[int], scores: list[float], pitch: int, rows: int, columns: int,
    height: int, width: int, classes: int, score_rows: int, stride: int,
) -> None:  # fmt: skip
    """As `mask_from_scores`. The scores are read only where the small mask has a boundary."""
    y, x = _position()
    if y >= height or x >= width:
        return
    top, bottom, _ = _neighbours(y, rows, height)
    left, right, _ = _neighbours(x, columns, width)
    top, bottom = top * pitch, bottom * pitch
    first = small[top + left]
    if first == small[top + right] and first == small[bottom + left] == small[bottom + right]:
        mask[y * width + x] = first
        return
    score_columns = pitch // stride
    top, bottom, down = _between(y, rows, height, stride, score_rows)
    left, right, across = _between(x, columns, width, stride, score_columns)
    top, bottom = top * score_columns, bottom * score_columns
    best, poison = (float32(-3e38), int32(0)), ZERO
    for label in range(classes):
        plane = label * score_rows * score_columns
        upper, lower = scores[plane + top + left], scores[plane + bottom + left]
        upper += (scores[plane + top + right] - upper) * across
        lower += (scores[plane + bottom + right] - lower) * across
        poison += (lower - upper) * ZERO
        best = _better(best, upper + (lower - upper) * down, label)
    mask[y * width + x] = best[1] if poison == ZERO else VOID


def compile_kernels() -> str:
    """One PTX module. Each kernel takes addresses, then 32-bit integers."""
    source_hash = hashlib.sha256(Path(__file__).read_text().encode()).hexdigest()
    parts = [f"// Written by `make kernels`. Do not edit.\n// source: {source_hash}\n"]
    kinds = {list[int]: types.CPointer(uint8), list[float]: types.CPointer(float32), int: int32}
    for kernel in (head, resize_and_pad, resize_as_pillow, enlarge, enlarge_by_scores):
        *parameters, _ = kernel.__annotations__.values()
        signature = tuple(kinds[each] for each in parameters)
        ptx, _ = cuda.compile_ptx(kernel, signature, cc=OLDEST_GPU)
        start = ptx.index(".visible .entry")
        if len(parts) == 1:
            parts += re.findall(r"(?m)^\.(?:version|target|address_size) .*\n", ptx)
        entry = ptx[start : ptx.index("\n}", start) + 3]
        mangled = entry.split()[2].removesuffix("(")
        parts.append("\n" + re.sub(r"\n\s*\n", "\n", entry.replace(mangled, kernel.__name__)))
    return "".join(parts)


if __name__ == "__main__":
    Path(__file__).with_name("kernels.ptx").write_text(compile_kernels())
