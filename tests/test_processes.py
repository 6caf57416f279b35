"""Forking, pickling and exiting. Each program runs in a process of its own, which may crash."""

import inspect
import os
import pickle
import subprocess
import sys

import numpy as np
import pytest

from fcnkit import InputError, Segmenter
from fcnkit.runtime.engines.cpu.engine import CpuEngine
from fcnkit.workflows.tiny_model import noise, tiny_model

START = """
import itertools, os, signal, sys, threading, time
import numpy as np
from fcnkit import InputError, Segmenter
image = np.random.default_rng(0).integers(0, 256, (64, 96, 3), np.uint8)

def segment_for_ever(segment, size, drop_stale=False):
    frames, started = itertools.repeat(np.zeros((size, size, 3), np.uint8)), threading.Event()
    def work():
        for _ in segment.stream(frames, drop_stale=drop_stale):
            started.set()
    threading.Thread(target=work, daemon=True).start()
    started.wait()
"""

FORK = """
segment = Segmenter(*sys.argv[1:3], threads=int(sys.argv[3]))
expected = segment(image).mask
under_way = segment.stream([image] * 20)
live = segment.stream(itertools.repeat(image), drop_stale=True)
next(under_way), next(live)
segment_for_ever(segment, 64)

def run():
    results = [segment(image), *segment.batch([image] * 6), *under_way]
    assert len(results) == 26 and all(np.array_equal(each.mask, expected) for each in results)

def read_the_parents_camera():
    try:
        next(live)
    except InputError:
        return
    sys.exit(1)

for action in (run, segment.close, read_the_parents_camera, lambda: None):
    if not (child := os.fork()):
        signal.alarm(60)
        action()
        sys.exit(0)
    assert os.waitpid(child, 0)[1] == 0, action
run()
"""


def python(program, *arguments):
    command = [sys.executable, "-W", "ignore", "-c", START + program, *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert (done.returncode, done.stderr) == (0, "")


@pytest.mark.skipif(not hasattr(os, "fork"), reason="this system cannot fork")
@pytest.mark.parametrize("threads", [2, 8])  # with 8, each lane has a pool of its own
def test_a_forked_child_can_run_close_or_exit(tiny, cpu_engine, threads):
    python(FORK, tiny, cpu_engine, threads)


@pytest.mark.parametrize("drop_stale", [False, True])
def test_exit_while_daemon_threads_segment(tiny, cpu_engine, drop_stale):
    program = f"""
for _ in range(3):
    segment_for_ever(Segmenter(*sys.argv[1:], threads=1), 1024, {drop_stale})
"""
    python(program, tiny, cpu_engine)


def test_a_pickle_holds_the_path_and_every_option(tiny, cpu_engine, monkeypatch, tmp_path):
    monkeypatch.chdir(tiny.parent)
    segment = Segmenter(tiny.name, cpu_engine, channels="bgr", max_side=64)
    stored = pickle.dumps(segment)
    monkeypatch.chdir(tmp_path)
    image = noise((90, 120), 0)
    assert np.array_equal(pickle.loads(stored)(image).mask, segment(image).mask)
    assert segment.__getstate__().keys() == inspect.signature(Segmenter).parameters.keys()
    with pytest.raises(InputError, match="from a file"):
        pickle.dumps(Segmenter(CpuEngine(tiny_model())))
