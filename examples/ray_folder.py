"""A folder of any size on Ray Data: python ray_folder.py fcn8s.onnx PHOTOS MASKS

On a cluster, every machine must see those three paths.
"""

import sys
from pathlib import Path

import ray

from fcnkit import InputError, Segmenter

model, photos, masks = (Path(word).resolve() for word in sys.argv[1:])
if photos in (masks, *masks.parents):
    sys.exit("MASKS must lie outside PHOTOS")


class Segment:
    def __init__(self):
        self.segment = Segmenter(model, "cpu", threads=1)  # Ray gives each actor one core

    def __call__(self, row):
        name = Path(row["path"]).relative_to(photos)
        try:
            self.segment(row["bytes"]).save(masks / f"{name}.png")
        except InputError as error:
            return {"error": f"{name}: {error}"}
        return {"error": ""}


ray.init()
workers = max(int(ray.cluster_resources()["CPU"]) - 1, 1)  # one core is left for reading
kinds = ["jpg", "jpeg", "png", "tif", "tiff", "bmp", "webp"]
files = ray.data.read_binary_files(str(photos), include_paths=True, file_extensions=kinds)
outcomes = files.map(Segment, compute=ray.data.ActorPoolStrategy(size=workers), num_cpus=1)
errors = [row["error"] for row in outcomes.iter_rows() if row["error"]]
sys.exit("\n".join(errors) or None)
