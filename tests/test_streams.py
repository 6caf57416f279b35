"""Batches, live streams, threads and closing."""

import itertools
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from fcnkit import InputError, Segmenter
from fcnkit.workflows.tiny_model import noise

IMAGES = [noise((20 + 9 * seed, 90 - 7 * seed), seed) for seed in range(8)]


@pytest.fixture
def segment(tiny):
    with Segmenter(tiny, "cpu", threads=2) as opened:
        yield opened
    assert not [each.name for each in threading.enumerate() if each.name == "fcnkit-reader"]


def test_a_batch_of_mixed_sizes_gives_what_one_by_one_gives(segment):
    segment.warm_up((64, 96))
    for result, image in zip(segment.batch(IMAGES), IMAGES, strict=True):
        assert np.array_equal(result.mask, segment(image).mask)
    assert segment.batch([]) == []
    for not_many in (IMAGES[0], "a.jpg", None):
        with pytest.raises(InputError, match="list or an iterator"):
            segment.batch(not_many)


def test_an_endless_source_is_read_only_a_little_ahead(segment):
    counter = itertools.count()
    stream = segment.stream(IMAGES[0] for _ in counter)
    assert [result.index for result in itertools.islice(stream, 50)] == list(range(50))
    assert next(counter) <= 55


def test_stale_frames_are_dropped_but_never_the_last(segment):
    first_is_taken, all_are_sent = threading.Event(), threading.Event()

    def camera():
        buffer = np.empty((40, 40, 3), np.uint8)
        for index in range(10):
            buffer[:] = noise((40, 40), index)
            yield buffer
            first_is_taken.wait()
        buffer[:] = 0
        all_are_sent.set()

    results = []
    for result in segment.stream(camera(), drop_stale=True):
        results.append(result)
        first_is_taken.set()
        all_are_sent.wait()
    assert [result.index for result in results] == [0, 9]
    assert np.array_equal(results[1].mask, segment(noise((40, 40), 9)).mask)


def test_a_live_stream_passes_on_its_sources_error(segment):
    def camera():
        yield IMAGES[0]
        raise OSError("unplugged")

    stream = segment.stream(camera(), drop_stale=True)
    assert next(stream).index == 0
    with pytest.raises(OSError, match="unplugged"):
        next(stream)


def test_abandoning_or_closing_stops_the_reader(segment):
    abandoned, kept = (
        segment.stream(itertools.repeat(IMAGES[0]), drop_stale=True) for _ in range(2)
    )
    next(abandoned), next(kept)
    del abandoned
    assert sum(each.name == "fcnkit-reader" for each in threading.enumerate()) == 1
    segment.close()
    with pytest.raises(InputError, match="closed"):
        next(kept)


def test_runs_in_flight_are_bounded(segment):
    session, running, counts = segment._engine._session, [], []

    class Counted:
        def run(self, *arguments):
            running.append(1)
            counts.append(len(running))
            threading.Event().wait(0.002)
            running.pop()
            return session.run(*arguments)

    segment._engine._session = Counted()
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(segment, IMAGES * 5))
    assert max(counts) <= 2


def test_closing_under_load_gives_a_right_mask_or_says_closed(tiny):
    expected = Segmenter(tiny, "cpu")(IMAGES[0]).mask

    def work(segment, busy, streams):
        frames = itertools.repeat(IMAGES[0])
        with pytest.raises(InputError, match="closed"):  # noqa: PT012
            for result in segment.stream(frames) if streams else map(segment, frames):
                assert np.array_equal(result.mask, expected)
                busy.set()

    for _ in range(10):
        segment, busy = Segmenter(tiny, "cpu", threads=2), threading.Event()
        with ThreadPoolExecutor(4) as pool:
            jobs = [pool.submit(work, segment, busy, number % 2) for number in range(4)]
            busy.wait()
            segment.close()
            [job.result() for job in jobs]
