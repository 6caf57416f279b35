"""Whether `suggest` and `uncertainty` find the right images, and how fast `suggest` is."""

import argparse
import resource
import tempfile
import time
from functools import cache
from pathlib import Path
from unittest.mock import patch

import numpy as np
import torch
from scipy.stats import spearmanr
from torch.nn import functional

from fcnkit import Segmenter
from fcnkit.core.images.arrays import normalise, resize_image, resize_mask
from fcnkit.core.images.files import read_image
from fcnkit.core.sizes import Size
from fcnkit.core.voc import VOID
from fcnkit.data.dataset import read_dataset
from fcnkit.data.options import DataOptions
from fcnkit.models.dinov2 import DinoV2
from fcnkit.runtime.engines.base import EngineOptions
from fcnkit.workflows.suggest import run
from fcnkit.workflows.suggest.features import IMAGENET_SPEC, feature_size, pretrained_backbone


def labelled(folder, split):
    """Each image's path and true mask."""
    found = read_dataset(DataOptions(folder), [split]).splits[split]
    return [(pair.image, mask) for pair, (_, mask) in zip(found.pairs, found, strict=True)]


def ranking(arguments):
    """The rank correlation of `uncertainty` with three kinds of error, on `val`."""
    segment, rows = Segmenter(arguments.model, uncertainty=True), []
    for image, truth in labelled(arguments.data, "val"):
        result = segment(image)
        mask, truth = result.mask[truth != VOID], truth[truth != VOID]
        objects = np.isin(mask, segment.spec.foreground) | np.isin(truth, segment.spec.foreground)
        pairs = ((mask == label, truth == label) for label in np.union1d(mask, truth))
        miou = np.mean([(ours & true).sum() / (ours | true).sum() for ours, true in pairs])
        wrong = mask != truth
        rows.append(
            (result.uncertainty, wrong.sum() / max(objects.sum(), 1), wrong.mean(), 1 - miou)
        )
    uncertainty, *errors = zip(*rows, strict=True)
    for name, error in zip(("of the foreground", "of all pixels", "1 - mIoU"), errors, strict=True):
        print(f"error {name}: {spearmanr(uncertainty, error)[0]:.2f}")


def linear_miou(train, val, classes, seed):
    """Of a linear layer on frozen tokens. Each example is its CxHxW tokens and its mask."""
    torch.manual_seed(seed)
    tokens = torch.cat([each.flatten(1).T for each, _ in train])
    shares = []
    for each, mask in train:
        small = resize_mask(mask, Size(*(8 * side for side in each.shape[1:])))
        planes = functional.one_hot(torch.tensor(small).long().clamp(max=classes), classes + 1)
        shares.append(functional.avg_pool2d(planes.permute(2, 0, 1).float(), 8)[:-1].flatten(1).T)
    targets, mean, deviation = torch.cat(shares), tokens.mean(dim=0), tokens.std(dim=0)
    layer, tokens = torch.nn.Linear(len(mean), classes), (tokens - mean) / deviation
    optimiser = torch.optim.AdamW(layer.parameters(), 3e-3, weight_decay=0.1)
    for _ in range(300):
        rows = torch.randint(len(tokens), (1024,))
        optimiser.zero_grad()
        functional.cross_entropy(layer(tokens[rows]), targets[rows]).backward()
        optimiser.step()
    counts = np.zeros(classes**2)
    for each, mask in val:
        truth = mask[1::3, 1::3]
        scores = layer((each.permute(1, 2, 0) - mean) / deviation).detach().permute(2, 0, 1)
        found = functional.interpolate(scores[None], truth.shape, mode="bilinear")[0].max(dim=0)[1]
        pairs = (truth.astype(int) * classes + found.numpy())[truth != VOID]
        counts += np.bincount(pairs, minlength=classes**2)
    counts = counts.reshape(classes, classes)
    return 100 * np.mean(counts.diagonal() / (counts.sum(0) + counts.sum(1) - counts.diagonal()))


def choice(arguments):
    """The mIoU on `val` from 40 suggested images of `train`, and from 40 random ones."""
    backbone = pretrained_backbone(None)

    @torch.no_grad()
    def example(path, mask):
        image = resize_image(read_image(path), feature_size(Size(*mask.shape)))
        return backbone(torch.from_numpy(normalise(image[None], IMAGENET_SPEC)))[32][0], mask

    train, scores = labelled(arguments.data, "train"), []
    val = [example(*each) for each in labelled(arguments.data, "val")]
    tokens_of = cache(lambda place: example(*train[place]))
    classes = 1 + max(int(mask[mask != VOID].max()) for _, mask in train)
    seen = seen_in([path for path, _ in train])
    for seed in range(arguments.seeds):
        at_random = np.random.default_rng(seed).permutation(len(train))[:40].tolist()
        picks = (
            list(map(tokens_of, each)) for each in (run.choose(seen, 0, 40, None, seed), at_random)
        )
        scores.append([linear_miou(each, val, classes, seed) for each in picks])
        print("seed {}: suggested {:.1f}, random {:.1f}".format(seed, *scores[-1]))
    print("mean: suggested {:.1f}, random {:.1f}".format(*np.mean(scores, axis=0)))


def seen_in(paths):
    """Run the whole command, print its rate, and give what it chose from."""
    in_backbone, forward = [], DinoV2.forward

    def timed_forward(self, image):
        before = time.process_time()
        features = forward(self, image)
        in_backbone.append(time.process_time() - before)
        return features

    began = time.process_time()
    with (
        tempfile.TemporaryDirectory() as folder,
        patch.object(DinoV2, "forward", timed_forward),
        patch.object(run, "choose", wraps=run.choose) as choose,
    ):
        run.suggest(paths, Path(folder), 40, options=EngineOptions())
    total = time.process_time() - began
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1000
    print(
        f"{len(in_backbone):,} images in {total:.1f} s of CPU time, at "
        f"{sum(in_backbone) / total:.0%} of the backbone's rate; peak {peak:.0f} MB"
    )
    return choose.call_args.args[0]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    jobs = {"ranking": ranking, "choice": choice, "rate": lambda given: seen_in([given.data])}
    parser.add_argument("job", choices=jobs)
    parser.add_argument("data", type=Path, help="a data set; for `rate`, any folder of images")
    parser.add_argument("--model", type=Path, help="for `ranking`")
    parser.add_argument("--seeds", type=int, default=3)
    arguments = parser.parse_args()
    jobs[arguments.job](arguments)
