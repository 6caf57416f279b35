"""The frontier race: its arithmetic, and the scripts around the peers' graphs."""

import os
import random
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import onnx
import pytest

with patch.dict(os.environ):  # the benchmarks' telemetry switches must not reach other tests
    from benchmarks.frontier.ratios import OURS, OURS_UNLABELLED, Match, Point, frontier, matches


@pytest.fixture
def peers(monkeypatch):
    monkeypatch.setenv("CI", "true")
    monkeypatch.setenv("ORT_DISABLE_TELEMETRY", "1")
    return pytest.importorskip("benchmarks.frontier.peers")


def test_the_frontier_is_the_points_that_no_other_dominates():
    draw = random.Random(0)
    for _ in range(100):  # on a coarse grid, so that ties are common
        places = {(draw.randint(1, 6), draw.randint(1, 6)) for _ in range(8)}
        undominated = [
            (ms, miou)
            for ms, miou in sorted(places)
            if not any(a <= ms and b >= miou for a, b in places - {(ms, miou)})
        ]
        found = frontier(Point("peer", "", miou, ms) for ms, miou in places)
        assert [(point.ms, point.miou) for point in found] == undominated


def test_each_frontier_point_meets_our_fastest_model_that_is_as_accurate():
    points = [
        Point("a", "fast", 0.4, 4),
        Point("a", "beaten by another family", 0.5, 12),
        Point("b", "middling", 0.6, 9),
        Point("b", "best", 0.7, 30),
        Point(OURS, "too coarse", 0.39, 1),
        Point(OURS, "level", 0.4, 2),
        Point(OURS, "slow", 0.61, 8),
        Point(OURS, "good", 0.65, 6),
        Point(OURS_UNLABELLED, "taught", 0.8, 3),
    ]

    def rows(group):
        found = matches(points, group)
        return [(each.peer.name, each.ours and each.ours.name, each.ratio) for each in found]

    assert rows(OURS) == [("fast", "level", 2), ("middling", "good", 1.5), ("best", None, None)]
    assert rows(OURS_UNLABELLED) == [
        ("fast", "taught", 4 / 3),
        ("middling", "taught", 3),
        ("best", "taught", 10),
    ]


@pytest.mark.parametrize(
    ("ms", "verdict"), [(5, "won"), (5.01, "ahead"), (10, "ahead"), (10.01, "lost"), (None, "lost")]
)
def test_only_twice_the_speed_is_a_win(ms, verdict):
    ours = Point(OURS, "", 0.5, ms) if ms else None
    assert Match(Point("peer", "", 0.5, 10), ours).verdict == verdict


def test_a_peer_is_not_timed_if_its_graph_is_as_accurate_at_a_lower_resolution(peers):
    from benchmarks.frontier.race import contenders

    mious = {
        peers.Peer("fpn", 0.5, "fp32"): 0.5,
        peers.Peer("fpn", 0.7, "fp32"): 0.6,
        peers.Peer("fpn", 1.0, "int8"): 0.4,
        peers.Peer("lraspp", 1.0, "fp32"): 0.4,
    }
    assert contenders(mious | {peers.Peer("fpn", 1.0, "fp32"): 0.6}) == list(mious)


@pytest.mark.parametrize("for_one_size", [False, True])
@pytest.mark.parametrize("precision", ["fp32", "dynamic-int8"])
def test_a_peers_script_puts_each_class_where_it_is(peers, precision, for_one_size, tmp_path):
    """Each token is its patch's mean colour, and the linear layer picks the strongest channel."""
    data, peer = SimpleNamespace(folder=tmp_path), peers.Peer("dinov2", 0.5, precision)
    header = '<ir_version: 9, opset_import: ["" : 18]> tokens'
    pool = "tokens = AveragePool<kernel_shape = [14, 14], strides = [14, 14]>(floats)"
    peer.graph_file(data).parent.mkdir()
    if precision == "fp32":
        text = f"{header} (float[1, 3, h, w] floats) => (float[1, 3, ?, ?] tokens) {{ {pool} }}"
        model = peers.core().read_model(onnx.parser.parse_model(text).SerializeToString())
        peers.ov.save_model(model, peer.graph_file(data))
    else:
        text = f"""{header} (uint8[1, height, width, 3] image) => (float[1, 3, ?, ?] tokens) {{
            planes = Transpose<perm = [0, 3, 1, 2]>(image)
            floats = Cast<to = 1>(planes)
            {pool}
        }}"""
        onnx.save(onnx.parser.parse_model(text), peer.graph_file(data))
    np.savez(peer.linear_file(data), weight=np.eye(3, dtype="f4"), bias=np.zeros(3, "f4"))
    truth = np.zeros((112, 168), np.uint8)
    truth[:, 56:], truth[84:, 56:] = 1, 2
    image = 255 * np.eye(3, dtype=np.uint8)[truth]

    mask = peers.script_of(peer, data, image if for_one_size else None)(image)

    assert (mask == truth).mean() > 0.99  # interpolation rounds the corner where three meet
