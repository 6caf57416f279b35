"""Looking at each image once, choosing, and copying the chosen ones to a folder."""

import logging
import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from fractions import Fraction
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from fcnkit.core.errors import InputError, ModelError, require
from fcnkit.core.files import check_copy, check_output, check_replaceable, copy_file
from fcnkit.core.images.arrays import Floats, Levels, Pixels, as_rgb
from fcnkit.core.images.bit_depth import choose_range, percentiles
from fcnkit.core.images.files import IMAGE_SUFFIXES, read_levels, save_image
from fcnkit.core.spec import Bands, ModelSpec
from fcnkit.data.finding import unmarked_pictures
from fcnkit.data.near_duplicates import thumbnail
from fcnkit.data.video import Frame, Video
from fcnkit.runtime.engines.base import EngineOptions
from fcnkit.runtime.segmenter import Segmenter
from fcnkit.workflows.open_model import open_model, sizes_of
from fcnkit.workflows.predict.outputs import IMAGE_KIND, gather, is_video, output_stems
from fcnkit.workflows.predict.run import noting_failure
from fcnkit.workflows.suggest.choose import Seen, choose

MAX_COUNT = 2000
_FRAME_STEP = 0.5  # seconds; frames closer than this seldom differ enough
_FRAMES_PER_PICK = 10  # but a short video is sampled more densely, to give this many
_DECODED_SIDE = 384  # a JPEG may shrink to this as it is decoded

log = logging.getLogger("fcnkit")


@dataclass
class Suggestions:
    considered: int = 0
    results: list[dict[str, Any]] = field(default_factory=list)
    failed: list[dict[str, str]] = field(default_factory=list)


class _Candidate(NamedTuple):
    source: Path
    time: Fraction | None  # in a video
    uncertainty: float | None


def suggest(
    inputs: Sequence[Path],
    folder: Path,
    count: int,
    *,
    model: Path | None = None,
    labelled: Sequence[Path] = (),
    engine: str = "auto",
    options: EngineOptions,
    max_side: int | None = None,
    tile: int | None = None,
    bands: Bands | None = None,
    weights: Path | None = None,
    seed: int = 0,
) -> Suggestions:
    """A bad input is recorded and the rest are used; if all are bad, that is an error."""
    if not 1 <= count <= MAX_COUNT:
        raise InputError(f"-n is {count}; it must be 1 to {MAX_COUNT:,}")
    if not model and (max_side or tile):
        raise InputError("--max-side and --tile say how a model runs; give --model, or drop them")
    names, known = _photographs(inputs, folder), _photographs(labelled, None)
    check_output(folder / "frame.png", (".png",))
    require("torch", extra="train", purpose="Suggesting images")
    progress = require("tqdm", extra="train", purpose="Suggesting images").tqdm
    from fcnkit.workflows.suggest.features import Describer

    done, candidates = Suggestions(), []
    with ExitStack() as stack:
        segment = None
        if model:
            images = sizes_of(path for path in names if not is_video(path))
            opened = stack.enter_context(open_model(model, engine, options, images, max_side, tile))
            segment = Segmenter(opened, max_side=max_side, tile=tile, uncertainty=True)
            bands = bands or segment.spec.bands
        describe = Describer(weights, options.device)
        features: list[Floats] = []
        thumbnails: list[Floats] = []
        bar = stack.enter_context(progress(disable=None, leave=False, unit=" images"))
        bar.total = None if any(map(is_video, names)) else len(known) + len(names)
        for place, source in enumerate([*known, *names]):
            with noting_failure(str(source), done.failed):
                for levels, time in _pictures(source, count, bands, is_whole=bool(segment)):
                    rgb = _in_colour(levels, segment, str(source))
                    if place >= len(known):
                        candidates.append(_Candidate(source, time, _uncertainty(segment, rgb)))
                    vector, small = describe(rgb)
                    features.append(vector)
                    thumbnails.append(thumbnail(small))
                    bar.update()
    if not candidates:
        raise InputError("\n".join(failure["error"] for failure in done.failed[:10]))

    first, done.considered = len(features) - len(candidates), len(candidates)
    doubts = [each.uncertainty or 0 for each in candidates] if model else None
    rows = choose(Seen(np.array(features), np.array(thumbnails)), first, count, doubts, seed)
    if len(rows) < min(count, len(candidates)):
        log.info("the other images are near-copies of those that are chosen or labelled")
    spec = segment.spec if segment else None
    done.results = _copied([candidates[row - first] for row in rows], names, folder, count, spec)
    return done


def _photographs(inputs: Sequence[Path], folder: Path | None) -> dict[Path, Path]:
    """Each image or video, with the name that its copy gets. A data set's masks are left out."""
    names = gather(inputs, folder)
    for source in filter(Path.is_dir, inputs):
        kept = set(map(os.path.realpath, unmarked_pictures(source)))
        images = [path for path in names if source in path.parents and not is_video(path)]
        masks = [path for path in images if os.path.realpath(path) not in kept]
        if len(masks) < len(images):  # else the folder itself is named like masks
            for path in masks:
                if path.suffix.lower() in IMAGE_SUFFIXES:
                    del names[path]
    return names


def _pictures(
    source: Path, count: int, bands: Bands | None, is_whole: bool
) -> Iterator[tuple[Levels, Fraction | None]]:
    if is_video(source):
        yield from _frames(source, count)
    else:
        yield read_levels(source, bands, None if is_whole else _DECODED_SIDE), None


def _frames(source: Path, count: int) -> Iterator[Frame]:
    with closing(Video(str(source.absolute()))) as video:
        dense = video.duration / (_FRAMES_PER_PICK * count)
        yield from video.frames(min(dense or _FRAME_STEP, _FRAME_STEP))


def _in_colour(levels: Levels, segment: Segmenter | None, name: str) -> Pixels:
    return as_rgb(levels, segment.spec if segment else _own_range(levels), name)


def _own_range(levels: Levels) -> ModelSpec | None:
    """With no model to give a 16-bit range, each image has its own."""
    if levels.itemsize == 1 or (values := percentiles(levels)) is None:
        return None
    return ModelSpec(("a", "b"), value_range=choose_range([values]))


def _uncertainty(segment: Segmenter | None, rgb: Pixels) -> float | None:
    if segment is None:
        return None
    if (uncertainty := segment(rgb).uncertainty) is None:
        raise ModelError(
            f"on the {segment.engine} engine this model gives only masks, so its uncertainty is "
            "not known; export it with --with confidence, or drop --model"
        )
    return uncertainty


def _copied(
    chosen: list[_Candidate],
    names: dict[Path, Path],
    folder: Path,
    count: int,
    spec: ModelSpec | None,
) -> list[dict[str, Any]]:
    """Nothing is written until every place is known to be free."""
    stems, records = output_stems(names), []
    frames: dict[Path, dict[Fraction, Path]] = {}
    for source, time, uncertainty in chosen:
        record: dict[str, Any] = {"input": str(source), "output": folder / names[source]}
        if time is None:
            check_copy(source, record["output"])
        else:
            path = folder / f"{stems[source]}-{round(1000 * time):08}ms.png"
            check_replaceable(path, IMAGE_KIND)
            frames.setdefault(source, {})[time] = path
            record |= {"output": path, "time": round(float(time), 6)}
        records.append(record if uncertainty is None else record | {"uncertainty": uncertainty})
    for candidate, record in zip(chosen, records, strict=True):
        if candidate.time is None:
            copy_file(candidate.source, record["output"])
    for source, paths in frames.items():
        for pixels, time in _frames(source, count):
            if time in paths:
                if pixels.ndim == 3:  # Pillow writes 16 bits only in grey
                    pixels = as_rgb(pixels, spec or _own_range(pixels))
                save_image(Image.fromarray(pixels), paths.pop(time), IMAGE_KIND)
            if not paths:  # and so a file that is cut short further on is not reported twice
                break
    return records
