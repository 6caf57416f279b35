"""The peers' frontier, and how much faster we are at each of its points."""

from collections.abc import Iterable
from typing import NamedTuple

AIM = 2  # times as fast as a peer
OURS = "ours"
OURS_UNLABELLED = "ours-unlabelled"


class Point(NamedTuple):
    group: str  # a family of peers, OURS or OURS_UNLABELLED
    name: str
    miou: float
    ms: float


class Match(NamedTuple):
    peer: Point
    ours: Point | None  # our fastest that is at least as accurate

    @property
    def ratio(self) -> float | None:
        return self.peer.ms / self.ours.ms if self.ours else None

    @property
    def verdict(self) -> str:
        if self.ratio is None or self.ratio < 1:
            return "lost"
        return "won" if self.ratio >= AIM else "ahead"


def frontier(points: Iterable[Point]) -> list[Point]:
    """From the fastest on, each point that is more accurate than all before it."""
    best: list[Point] = []
    for point in sorted(points, key=lambda point: (point.ms, -point.miou)):
        if not best or point.miou > best[-1].miou:
            best.append(point)
    return best


def matches(points: list[Point], group: str) -> list[Match]:
    """One group of our models against each point on the frontier of all peers together."""
    peers = frontier(point for point in points if point.group not in (OURS, OURS_UNLABELLED))
    ours = frontier(point for point in points if point.group == group)
    return [
        Match(peer, next((one for one in ours if one.miou >= peer.miou), None)) for peer in peers
    ]
