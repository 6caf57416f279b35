"""Segmenting each input, and writing what its format asks for."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fcnkit.core.errors import InputError
from fcnkit.core.images.files import check_bands_apply, is_georeferenced, save_image
from fcnkit.core.sizes import MAX_PIXELS
from fcnkit.core.spec import Bands
from fcnkit.core.urls import shown_name
from fcnkit.data.video import is_live
from fcnkit.importers.options import NOTHING_STATED, ImportOptions
from fcnkit.runtime.engines.base import Engine, EngineOptions
from fcnkit.runtime.resize_or_tile import Fitter
from fcnkit.runtime.segmentation import Segmentation, shares_of
from fcnkit.runtime.segmenter import Segmenter
from fcnkit.workflows.open_model import open_model, sizes_of
from fcnkit.workflows.predict.outputs import (
    PRELABEL_FORMATS,
    REGIONS_KIND,
    Outputs,
    is_video,
    plan_outputs,
    plan_recording,
)

if TYPE_CHECKING:
    from fcnkit.workflows.predict.prelabels import Prelabels

FEW_IMAGES = 100  # which the engine that starts soonest finishes first
_SCENE_OVERLAY_SIDE = 4096


@dataclass
class Predictions:
    engine: str
    results: list[dict[str, Any]] = field(default_factory=list)
    failed: list[dict[str, str]] = field(default_factory=list)


def predict(
    model: Path,
    inputs: Sequence[str | Path],
    folder: Path,
    engine: str,
    options: EngineOptions,
    *,
    format: str | None = None,
    overlay: bool = False,
    min_area: int = 0,
    uncertainty: bool = False,
    max_side: int | None = None,
    tile: int | None = None,
    bands: Bands | None = None,
    seconds: float | None = None,
    stated: ImportOptions = NOTHING_STATED,
) -> Predictions:
    """A bad input is recorded and the rest are done; if all are bad, that is an error."""
    live = [each for each in map(str, inputs) if is_live(each)]
    files = [Path(each) for each in inputs if str(each) not in live]
    outputs = plan_outputs(files, folder, format, overlay)
    videos = {str(path): outputs.pop(path) for path in list(outputs) if is_video(path)}
    videos |= {source: plan_recording(folder, number, format) for number, source in enumerate(live)}
    check_bands_apply(bands, outputs)
    if scenes := {path: outputs.pop(path) for path in list(outputs) if is_georeferenced(path)}:
        from fcnkit.data.geo.scene import rasterio

        rasterio()
    sizes = sizes_of([*outputs, *scenes])
    options = replace(options, is_brief=len(outputs) <= FEW_IMAGES and not (videos or scenes))
    opened = open_model(model, engine, options, sizes, max_side, tile, stated)
    settings: dict[str, Any] = {"max_side": max_side, "tile": tile}
    with opened, Segmenter(opened, bands=bands, uncertainty=uncertainty, **settings) as segment:
        done, writer = Predictions(segment.engine), _Writer(opened, format, min_area, uncertainty)
        for image, result in _each_outcome(segment, list(outputs)):
            with noting_failure(str(image), done.failed):
                if isinstance(result, InputError):
                    raise result
                done.results.append(writer.image(image, result, outputs[image]))
        for scene, paths in scenes.items():
            with noting_failure(str(scene), done.failed):
                done.results.append(writer.scene(scene, Fitter(opened, **settings), bands, paths))
        if writer.prelabels:
            writer.prelabels.finish()
        for source, paths in videos.items():
            from fcnkit.workflows.predict.video import predict_video

            with noting_failure(shown_name(source) if source in live else source, done.failed):
                done.results.append(predict_video(segment, source, paths, seconds, writer.finished))
    if not done.results:
        raise InputError("\n".join(failure["error"] for failure in done.failed[:10]))
    return done


@contextmanager
def noting_failure(source: str, failed: list[dict[str, str]]) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        cause = str(error) if source in str(error) else f"{source}: {error}"
        failed.append({"input": source, "error": cause})


class _Writer:
    """Writes an input's outputs, and gives its record."""

    def __init__(
        self, engine: Engine, format: str | None, min_area: int, uncertainty: bool
    ) -> None:
        self._engine, self._min_area, self._uncertainty = engine, min_area, uncertainty
        self.prelabels: Prelabels | None = None
        if format in PRELABEL_FORMATS:
            from fcnkit.workflows.predict.prelabels import open_prelabels

            self.prelabels = open_prelabels(engine.spec, format)

    def finished(self, result: Segmentation) -> dict[str, Any]:
        """Clean the mask in place, and give its figures."""
        record: dict[str, Any] = {"uncertainty": result.uncertainty} if self._uncertainty else {}
        if self._min_area > 1:
            from fcnkit.runtime.regions.specks import without_specks

            result.mask[:] = without_specks(result.mask, self._min_area)
        return {"areas": _present(result.areas), **record}

    def image(self, source: Path, result: Segmentation, paths: Outputs) -> dict[str, Any]:
        record = _named(source, paths) | self.finished(result)
        if result.spec.extra:
            record["mean_confidence"] = float(result.confidence.mean())
        if self.prelabels:
            self.prelabels.add(source, result, paths)
        else:
            result.save(paths["mask"])
        if "overlay" in paths:
            _save_overlay(result, paths["overlay"])
        return record

    def scene(
        self, source: Path, fitter: Fitter, bands: Bands | None, paths: Outputs
    ) -> dict[str, Any]:
        from fcnkit.data.geo.geojson import check_has_coordinates, save_geojson
        from fcnkit.data.geo.scene import open_scene
        from fcnkit.workflows.predict.geo import as_result, segment_scene

        spec = self._engine.spec
        with open_scene(source, replace(spec, bands=bands or spec.bands)) as scene:
            if "regions" in paths:
                check_has_coordinates(scene)
            if self.prelabels and scene.size.height * scene.size.width > MAX_PIXELS:
                raise InputError(
                    f"it is {scene.size}, and pre-labels take {MAX_PIXELS:,} pixels at most; "
                    "cut it up, or use --format geojson"
                )
            with segment_scene(scene, self._engine, fitter, self._min_area) as (mask, uncertainty):
                if self.prelabels:
                    self.prelabels.add(source, as_result(scene, mask, spec, scene.size), paths)
                elif "regions" in paths:
                    save_geojson(mask, spec, paths["regions"], REGIONS_KIND)
                else:
                    mask.save(paths["mask"])
                if "overlay" in paths:
                    size = scene.size.shrunk(_SCENE_OVERLAY_SIDE)
                    _save_overlay(as_result(scene, mask, spec, size), paths["overlay"])
        record = _named(source, paths) | {"areas": _present(shares_of(mask.counts, spec))}
        return record | {"uncertainty": uncertainty} if self._uncertainty else record


def _named(source: Path, paths: Outputs) -> dict[str, Any]:
    return {"input": str(source), **{role: str(path) for role, path in paths.items()}}


def _present(areas: dict[str, float]) -> dict[str, float]:
    return {name: share for name, share in areas.items() if share}


def _save_overlay(result: Segmentation, path: Path) -> None:
    from fcnkit.report.pictures import overlay_with_legend  # fonts are slow to import

    save_image(overlay_with_legend(result), path, "overlay")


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
