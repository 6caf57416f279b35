"""Timing every entrant of one set in turns."""

import itertools
from functools import partial
from pathlib import Path

import cv2
import numpy as np

from benchmarks.cpu_peers import Script
from benchmarks.frontier.accuracy import our_miou, peer_miou
from benchmarks.frontier.data import LabelledSet
from benchmarks.frontier.peers import Peer, script_of
from benchmarks.frontier.ratios import OURS, OURS_UNLABELLED, Point
from fcnkit import Segmenter
from fcnkit.measure.latency import race

IMAGES = 3
ROUNDS = 5
TURN_SECONDS = 0.05


def typical_images(data: LabelledSet) -> list[np.ndarray]:
    """The `val` images nearest in size to the one of median area, all resized to that one's."""
    sizes = np.array(data.splits["val"].sizes)
    median = sizes[np.argsort(sizes.prod(axis=1), kind="stable")[len(sizes) // 2]]
    nearest = np.argsort(np.abs(sizes - median).sum(axis=1), kind="stable")[:IMAGES]
    return [cv2.resize(data.splits["val"][index][0], median[::-1].tolist()) for index in nearest]


def our_files(data: LabelledSet) -> list[Path]:
    folders = (data.folder / group for group in (OURS, OURS_UNLABELLED))
    return [path for folder in folders for path in sorted(folder.glob("*.onnx"))]


def contenders(mious: dict[Peer, float]) -> list[Peer]:
    """All but those that the same graph matches at a lower resolution."""

    def matches(other: Peer, peer: Peer) -> bool:
        same_graph = other._replace(scale=peer.scale) == peer
        return same_graph and other.scale < peer.scale and mious[other] >= mious[peer]

    return [peer for peer in mious if not any(matches(other, peer) for other in mious)]


def _mask_of(segment: Segmenter, image: np.ndarray) -> np.ndarray:
    return segment(image).mask


def race_on(data: LabelledSet, peers: list[Peer], images: list[np.ndarray]) -> list[Point]:
    scripts: dict[tuple[str, str, float], Script] = {}
    mious = {peer: peer_miou(peer, data) for peer in peers}
    for peer in contenders(mious):
        scripts[peer.family, str(peer), mious[peer]] = script_of(peer, data, images[0])
    for path in our_files(data):
        segment = Segmenter(path)
        segment.warm_up(images[0].shape[:2])  # or it would compile during a rival's turn
        scripts[path.parent.name, path.stem, our_miou(path, data)] = partial(_mask_of, segment)
    calls = {
        entrant: partial(lambda run, feed: run(next(feed)), script, itertools.cycle(images))
        for entrant, script in scripts.items()
    }
    times = race(calls, ROUNDS, TURN_SECONDS, turn_calls=len(images), warm_up=2)
    return [Point(*entrant, latency.p50_ms) for entrant, latency in times.items()]
