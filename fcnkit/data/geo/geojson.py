"""A mask's regions in longitude and latitude, as RFC 7946 has them."""

import json
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fcnkit.core.errors import InputError
from fcnkit.core.files import atomic_write
from fcnkit.core.spec import ModelSpec
from fcnkit.data.geo.mask import GeoMask
from fcnkit.data.geo.scene import Scene, rasterio
from fcnkit.runtime.segmentation import PREDICTED

_LONGEST_SIDE = 256  # pixels; a longer one is no longer straight in longitude and latitude
_DECIMALS = 9  # a tenth of a millimetre
_AT_ONCE = 1000
_POLAR_RADIUS = 6_356_752.314  # of WGS 84, in metres
_ECCENTRICITY_SQUARED = 0.006_694_38

Ring = NDArray[np.float64]  # Nx2; the first point is also the last


def check_has_coordinates(scene: Scene) -> None:
    crs = scene.dataset.crs
    if not (crs and (crs.is_projected or crs.is_geographic)) or scene.dataset.transform.is_identity:
        raise InputError(
            f"{scene.name} lacks a coordinate system or a transform, and GeoJSON needs both; "
            "give it them with gdal_edit or gdalwarp"
        )


def save_geojson(mask: GeoMask, spec: ModelSpec, path: Path, kind: str) -> None:
    """Every class but the background, largest region first."""
    library, wanted = rasterio(), set(spec.foreground)
    with mask.open() as dataset, atomic_write(path, kind) as file:
        pixel = abs(dataset.transform.determinant)
        regions = []
        for shape, label in library.features.shapes(library.band(dataset, 1), connectivity=8):
            if label in wanted:
                rings = [np.array(ring) for ring in shape["coordinates"]]
                outer, *holes = (abs(_signed_area(ring)) / pixel for ring in rings)
                regions.append((round(outer - sum(holes)), spec.classes[int(label)], rings))
        regions.sort(key=lambda region: -region[0])
        file.write(b'{"type": "FeatureCollection", "description": "%s"' % PREDICTED.encode())
        file.write(b', "features": [')
        longest = _LONGEST_SIDE * pixel**0.5
        for first in range(0, len(regions), _AT_ONCE):
            some = regions[first : first + _AT_ONCE]
            shapes = [
                {"type": "Polygon", "coordinates": [_divided(ring, longest) for ring in rings]}
                for _, _, rings in some
            ]
            placed = library.warp.transform_geom(dataset.crs, "EPSG:4326", shapes)
            features = (
                json.dumps(_feature(name, area, shape))
                for (area, name, _), shape in zip(some, placed, strict=True)
            )
            file.write((",\n" if first else "\n").encode() + ",\n".join(features).encode())
        file.write(b"\n]}")


def _feature(name: str, area: int, shape: dict[str, Any]) -> dict[str, Any]:
    """A region across the 180th meridian has been cut into a MultiPolygon."""
    is_whole = shape["type"] == "Polygon"
    parts, square_metres = [], 0.0
    for part in [shape["coordinates"]] if is_whole else shape["coordinates"]:
        rings = []
        for number, ring in enumerate(map(np.array, part)):
            if (_signed_area(ring) > 0) != (number == 0):  # anticlockwise, and holes clockwise
                ring = ring[::-1]
            square_metres += _signed_area(ring) * _square_degree(float(ring[:, 1].mean()))
            rings.append(ring.round(_DECIMALS).tolist())
        parts.append(rings)
    return {
        "type": "Feature",
        "properties": {"name": name, "area": area, "area_m2": float(f"{square_metres:.6g}")},
        "geometry": {"type": shape["type"], "coordinates": parts[0] if is_whole else parts},
    }


def _signed_area(ring: Ring) -> float:
    x, y = (ring - ring[0]).T
    return float((x[:-1] * y[1:] - x[1:] * y[:-1]).sum() / 2)


def _square_degree(latitude: float) -> float:
    """In square metres on the ground, which those of a projection need not be."""
    angle = np.radians(latitude)
    radius = _POLAR_RADIUS / (1 - _ECCENTRICITY_SQUARED * np.sin(angle) ** 2)
    return float(np.radians(radius) ** 2 * np.cos(angle))


def _divided(ring: Ring, longest: float) -> list[list[float]]:
    parts = np.ceil(np.hypot(*np.diff(ring, axis=0).T) / longest)
    ends = np.concatenate([[0], parts.cumsum()])
    return np.transpose(
        [np.interp(np.arange(ends[-1] + 1), ends, each) for each in ring.T]
    ).tolist()
