"""Are thin, rare regions learned? 6-pixel cracks in 3000x4000 grey images."""

import argparse
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

from benchmarks import TRAINED
from fcnkit.cli import main
from fcnkit.core.images.files import save_image

HEIGHT, WIDTH, CRACK_WIDTH = 3000, 4000, 6


def concrete(random: np.random.Generator, width: int) -> tuple[Image.Image, Image.Image]:
    """Stains and dark spots are there so that darkness alone does not tell a crack."""
    surface = random.normal(140, 10, (HEIGHT, WIDTH))
    for cell, depth in ((400, 15), (40, 8), (8, 6)):
        coarse = random.normal(0, depth, (HEIGHT // cell, WIDTH // cell)).astype(np.float32)
        surface += np.asarray(
            Image.fromarray(coarse).resize((WIDTH, HEIGHT), Image.Resampling.BICUBIC)
        )
    mask, spots = Image.new("L", (WIDTH, HEIGHT)), Image.new("L", (WIDTH, HEIGHT))
    for _ in range(2):
        turns = random.uniform(0, 2 * np.pi) + random.normal(0, 0.3, 40).cumsum()
        steps = 20 * np.stack([np.cos(turns), np.sin(turns)], axis=1)
        points = random.uniform(0.2, 0.8, 2) * (WIDTH, HEIGHT) + steps.cumsum(axis=0)
        ImageDraw.Draw(mask).line(points.ravel().tolist(), 255, width, joint="curve")
    for place in random.uniform(0, 1, (300, 2)) * (WIDTH, HEIGHT):
        ImageDraw.Draw(spots).circle(place.tolist(), random.uniform(3, 14), 255)
    surface -= 45 / 255 * np.maximum(np.asarray(mask), np.asarray(spots))
    return Image.fromarray(surface.clip(0, 255).astype(np.uint8)), mask


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=int, default=5)
    parser.add_argument("--width", type=int, default=CRACK_WIDTH, help="of a crack, in pixels")
    parser.add_argument("--backbone", default="dinov2")
    given = parser.parse_args()
    folder: Path = TRAINED / f"cracks{given.width}"
    for number in range(given.images):
        image, mask = concrete(np.random.default_rng(number), given.width)
        print(f"cracks cover {np.mean(np.asarray(mask) > 0):.3%}")
        save_image(image, folder / f"images/wall{number}.jpg")
        save_image(mask, folder / f"masks/wall{number}.png")
    try:
        main(["train", str(folder), "--backbone", given.backbone, "-o", f"{folder}.pt"])
    finally:
        main(["eval", f"{folder}.pt", str(folder)])
