"""Pre-labels: a model's masks as polygons, with their images, in a labelling tool's own format."""

import json
import re
from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import Element, SubElement, indent, tostring

from PIL import Image

from fcnkit.core.errors import InputError
from fcnkit.core.files import copy_file, write_bytes
from fcnkit.core.images.files import save_image
from fcnkit.core.sizes import Size
from fcnkit.core.spec import ModelSpec
from fcnkit.runtime.regions.simplify import Polygon, simple_polygons
from fcnkit.runtime.segmentation import PREDICTED, Segmentation
from fcnkit.workflows.predict.outputs import IMAGE_KIND, PRELABELS_KIND, Outputs, is_copied

_NOT_IN_XML = re.compile("[\x00-\x1f\ud800-\udfff\ufffe\uffff]")


class Prelabels(ABC):
    inclusive = False  # the tool paints every pixel that an outline touches

    def __init__(self, spec: ModelSpec, format: str) -> None:
        self.spec, self._format = spec, format

    def add(self, source: Path, result: Segmentation, paths: Outputs) -> None:
        polygons = simple_polygons(result.mask, self.spec, inclusive=self.inclusive)
        self.check_text(paths["image"].as_posix())
        if is_copied(source, self._format):
            copy_file(source, paths["image"])
        else:
            save_image(Image.fromarray(result.overlay(opacity=0)), paths["image"], IMAGE_KIND)
        self._add(paths, Size(*result.mask.shape), polygons)

    def check_text(self, text: str) -> None:  # noqa: B027
        """Refuse a name that the format cannot hold."""

    def finish(self) -> None:  # noqa: B027
        """Write what all the images share."""

    @abstractmethod
    def _add(self, paths: Outputs, size: Size, polygons: list[Polygon]) -> None:
        """Where polygons overlap, the later, which is the smaller, must lie on top."""


class _Labelme(Prelabels):
    inclusive = True

    def _add(self, paths: Outputs, size: Size, polygons: list[Polygon]) -> None:
        shapes: list[dict[str, Any]] = [
            {
                "label": region.name, "points": points.tolist(), "group_id": None,
                "description": PREDICTED, "shape_type": "polygon", "flags": {},
            }
            for region, points in polygons
        ]  # fmt: skip
        document = {
            "version": "5.0.0", "flags": {"model-labelled": True}, "shapes": shapes,
            "imagePath": paths["image"].name, "imageData": None,
            "imageHeight": size.height, "imageWidth": size.width,
        }  # fmt: skip
        write_bytes(paths["labels"], json.dumps(document).encode(), PRELABELS_KIND)


class _Coco(Prelabels):
    def __init__(self, spec: ModelSpec, format: str) -> None:
        super().__init__(spec, format)
        self._path: Path | None = None
        self._ids = {spec.classes[label]: id for id, label in enumerate(spec.foreground, 1)}
        self._images: list[dict[str, Any]] = []
        self._annotations: list[str] = []  # text takes a tenth of the memory of lists

    def _add(self, paths: Outputs, size: Size, polygons: list[Polygon]) -> None:
        self._path, image_id = paths["labels"], len(self._images) + 1
        name = paths["image"].relative_to(self._path.parent.parent / "images/default").as_posix()
        self._images.append({"id": image_id, "file_name": name, **size._asdict()})
        for region, points in polygons:
            left, top, right, bottom = region.box
            annotation = {
                "id": len(self._annotations) + 1, "image_id": image_id,
                "category_id": self._ids[region.name], "segmentation": [points.ravel().tolist()],
                "area": region.area, "bbox": [left, top, right - left, bottom - top], "iscrowd": 0,
            }  # fmt: skip
            self._annotations.append(json.dumps(annotation))

    def finish(self) -> None:
        if self._path:
            names = [
                {"id": id, "name": name, "supercategory": ""} for name, id in self._ids.items()
            ]
            head = {"info": {"description": PREDICTED}, "licenses": [], "categories": names}
            text = json.dumps(head | {"images": self._images}).removesuffix("}")
            text += ', "annotations": [\n' + ",\n".join(self._annotations) + "\n]}"
            write_bytes(self._path, text.encode(), PRELABELS_KIND)


class _Cvat(Prelabels):
    """CVAT for images 1.1."""

    def __init__(self, spec: ModelSpec, format: str) -> None:
        super().__init__(spec, format)
        self._path: Path | None = None
        self._root = Element("annotations")
        SubElement(self._root, "version").text = "1.1"
        self._task = SubElement(SubElement(self._root, "meta"), "task")
        SubElement(self._task, "name").text = PREDICTED
        SubElement(self._task, "mode").text = "annotation"
        labels = SubElement(self._task, "labels")
        for name, colour in zip(spec.classes, spec.palette, strict=True):
            self.check_text(name)
            label = SubElement(labels, "label")
            for tag, text in (
                ("name", name),
                ("color", f"#{bytes(colour).hex()}"),
                ("type", "any"),
            ):
                SubElement(label, tag).text = text
            SubElement(label, "attributes")
        self._count = 0

    def check_text(self, text: str) -> None:
        if _NOT_IN_XML.search(text):
            raise InputError(
                f"the name {text!r} has a character that XML cannot hold; change it, or use "
                "--format coco"
            )

    def _add(self, paths: Outputs, size: Size, polygons: list[Polygon]) -> None:
        self._path = paths["labels"]
        name = paths["image"].relative_to(self._path.parent / "images").as_posix()
        sides = {"width": str(size.width), "height": str(size.height)}
        image = SubElement(self._root, "image", {"id": str(self._count), "name": name, **sides})
        self._count += 1
        for region, points in polygons:
            text = ";".join(f"{x:.1f},{y:.1f}" for x, y in points.tolist())
            SubElement(
                image, "polygon", label=region.name, source="auto", occluded="0", points=text,
                z_order="0",
            )  # fmt: skip
        if not polygons:  # an image with nothing in it would seem one that nobody has labelled
            name = self.spec.classes[self.spec.background or 0]
            SubElement(image, "tag", label=name, source="auto")

    def finish(self) -> None:
        if self._path:
            SubElement(self._task, "size").text = str(self._count)
            indent(self._root)
            text = tostring(self._root, "utf-8", xml_declaration=True)
            write_bytes(self._path, text, PRELABELS_KIND)


def open_prelabels(spec: ModelSpec, format: str) -> Prelabels:
    writers: dict[str, type[Prelabels]] = {"cvat": _Cvat, "labelme": _Labelme, "coco": _Coco}
    return writers[format](spec, format)
