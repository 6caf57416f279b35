"""The CPU engines' threads."""

import os
import threading

import numpy as np
import pytest

from fcnkit import InputError, Segmenter
from fcnkit.core.cpu_count import usable_cores
from fcnkit.workflows.tiny_model import noise


@pytest.mark.parametrize(
    ("files", "cores"),
    [
        ({}, 8),
        ({"sys/fs/cgroup/cpu.max": "max 100000\n"}, 8),
        ({"sys/fs/cgroup/cpu.max": "250000 100000\n"}, 2),
        ({"sys/fs/cgroup/cpu.max": "50000 100000\n"}, 1),
        ({"proc/self/cgroup": "0::/a/b\n", "sys/fs/cgroup/a/cpu.max": "300000 100000\n"}, 3),
        ({f"sys/fs/cgroup/cpu/cpu.cfs_{k}_us": v for k, v in (("quota", "4"), ("period", "1"))}, 4),
        (
            {f"sys/devices/system/cpu/cpu{n}/topology/thread_siblings_list": "0-1" for n in (0, 1)},
            7,
        ),
    ],
)
def test_threads_follow_affinity_and_container_limits(files, cores, tmp_path, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(8)), raising=False)
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert usable_cores(tmp_path) == cores


@pytest.mark.parametrize("threads", [1, 2, 8])
def test_a_stream_side_by_side_gives_the_same_masks_and_leaves_no_thread(tiny, cpu_engine, threads):
    frames = [noise((33 + seed, 70), seed) for seed in range(30)]
    before = set(threading.enumerate())
    with Segmenter(tiny, cpu_engine, threads=threads) as segment:
        for frame, result in zip(frames, segment.stream(frames), strict=True):
            assert np.array_equal(result.mask, segment(frame).mask)
    assert set(threading.enumerate()) <= before


@pytest.mark.parametrize("channels", ["rgb", "bgr"])
def test_a_frame_that_two_threads_shrink_is_the_same_and_is_copied(tiny, channels):
    frame = noise((721, 1283), 0)
    one, two = (Segmenter(tiny, "cpu", threads=n, max_side=300, channels=channels) for n in (1, 2))
    expected, found = one(frame), two(frame)
    frame[:] = 0
    assert np.array_equal(found.mask, expected.mask)
    assert np.array_equal(found.overlay(), expected.overlay())


def test_warming_up_a_large_frame_that_is_shrunk_readies_its_stream(tiny):
    segment = Segmenter(tiny, "cpu", threads=2, max_side=64)
    segment.warm_up((1080, 1920))
    assert segment._engine._shared_lane_session


def test_a_bad_thread_count(tiny):
    with pytest.raises(InputError, match="threads is 0"):
        Segmenter(tiny, threads=0)
