"""`predict`: write a mask, and perhaps an overlay, for each image; an overlay for each video."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from fcnkit.core.errors import InputError
from fcnkit.core.image_files import check_bands_apply, save_image
from fcnkit.core.spec import Bands
from fcnkit.core.urls import shown_name
from fcnkit.data.video import is_live
from fcnkit.runtime.engines.base import EngineOptions
from fcnkit.runtime.segmentation import Segmentation
from fcnkit.runtime.segmenter import Segmenter
from fcnkit.workflows.open_model import open_model, sizes_of
from fcnkit.workflows.predict_outputs import is_video, plan_outputs, recording_path
from fcnkit.workflows.predict_video import predict_video


@dataclass
class Predictions:
    engine: str
    results: list[dict[str, Any]] = field(default_factory=list)
    failed: list[dict[str, str]] = field(default_factory=list)

    def fail(self, source: str, error: InputError) -> None:
        cause = str(error) if source in str(error) else f"{source}: {error}"
        self.failed.append({"input": source, "error": cause})


def predict(
    model: Path,
    inputs: Sequence[str | Path],
    folder: Path,
    engine: str,
    options: EngineOptions,
    *,
    overlay: bool = False,
    max_side: int | None = None,
    tile: int | None = None,
    bands: Bands | None = None,
    seconds: float | None = None,
) -> Predictions:
    """A bad input is recorded and the rest are done; if all are bad, that is an error."""
    live = [each for each in map(str, inputs) if is_live(each)]
    outputs = plan_outputs(
        [Path(each) for each in inputs if str(each) not in live], folder, overlay
    )
    videos = {str(path): outputs.pop(path)[0] for path in list(outputs) if is_video(path)}
    videos |= {source: recording_path(folder, number) for number, source in enumerate(live)}
    check_bands_apply(bands, outputs)
    opened = open_model(model, engine, options, sizes_of(outputs), max_side, tile)
    with opened, Segmenter(opened, max_side=max_side, tile=tile, bands=bands) as segment:
        done = Predictions(segment.engine)
        for image, result in _each_outcome(segment, list(outputs)):
            try:
                if isinstance(result, InputError):
                    raise result
                done.results.append({"input": str(image), **_written(result, outputs[image])})
            except InputError as error:
                done.fail(str(image), error)
        for source, path in videos.items():
            try:
                done.results.append(predict_video(segment, source, path, seconds))
            except InputError as error:
                done.fail(shown_name(source) if source in live else source, error)
    if not done.results:
        raise InputError("\n".join(failure["error"] for failure in done.failed[:10]))
    return done


def _written(result: Segmentation, paths: list[Path]) -> dict[str, Any]:
    result.save(paths[0])
    if paths[1:]:
        from fcnkit.report.pictures import overlay_with_legend  # fonts are slow to import

        save_image(overlay_with_legend(result), paths[1], "overlay")
    record: dict[str, Any] = dict(zip(("mask", "overlay"), map(str, paths), strict=False))
    record["areas"] = {name: share for name, share in result.areas.items() if share}
    if result.spec.extra:
        record["mean_confidence"] = float(result.confidence.mean())
    return record


def _each_outcome(
    segment: Segmenter, images: list[Path]
) -> Iterator[tuple[Path, Segmentation | InputError]]:
    """Through `stream`, so that reading and writing overlap the network. A bad image ends a
    stream, after the good ones before it, and the next stream begins behind it."""
    done = 0
    while done < len(images):
        rest = (images[index] for index in range(done, len(images)))
        try:
            for result in segment.stream(rest) if len(images) > 1 else map(segment, rest):
                yield images[done], result
                done += 1
        except InputError as error:
            yield images[done], error
            done += 1
