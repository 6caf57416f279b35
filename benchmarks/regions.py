"""What `regions()` costs beside an inference, and on noise. All times are CPU time, one thread."""

import argparse
import statistics
import time
from functools import partial
from pathlib import Path

import numpy as np

from fcnkit import Segmenter
from fcnkit.core.images.arrays import resize_image
from fcnkit.core.images.files import find_images, read_image
from fcnkit.core.sizes import Size
from fcnkit.runtime.regions.region import find_regions


def timed(call):
    start = time.process_time()
    return call(), 1000 * (time.process_time() - start)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("photos", type=Path, help="a folder of images like the model's own")
    arguments = parser.parse_args()
    photos = find_images(arguments.photos)[::7][:7]
    for size, max_side in (
        (Size(320, 480), 480),
        (Size(1080, 1920), 480),
        (Size(1080, 1920), 1920),
    ):
        segment, pairs = Segmenter(arguments.model, "cpu", threads=1, max_side=max_side), []
        for photo in photos:
            result, inference = timed(partial(segment, resize_image(read_image(photo), size)))
            pairs.append((inference, timed(result.regions)[1]))
        inference, regions = map(statistics.median, zip(*pairs, strict=True))
        print(
            f"{size}, run at up to {max_side}: inference {inference:.0f} ms, "
            f"regions {regions:.1f} ms ({regions / inference:.1%})"
        )
    for side in (160, 500, 1000):
        mask = np.random.default_rng(0).integers(0, 6, (side, side), np.uint8)
        found, ms = timed(partial(find_regions, mask, "abcdef", range(6)))
        print(f"noise, {len(found):,} regions: {ms:.0f} ms, {1000 * ms / len(found):.1f} µs each")
