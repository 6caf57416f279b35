import http.server
import threading
from contextlib import closing
from fractions import Fraction
from functools import partial

import av
import numpy as np
import pytest

from fcnkit import InputError, Segmenter
from fcnkit.data.video import Video, is_live, shown_name
from fcnkit.workflows.tiny_model import noise
from tests.helpers import fcnkit, write_video

TIMES = [0, 40, 80, 200, 240, 700, 740, 780]  # in ms, at an uneven rate


def frames(size=(64, 96)):
    """A bright block that moves, in the upper left."""
    pictures = np.full((len(TIMES), *size, 3), (30, 60, 120), np.uint8)
    for step, picture in enumerate(pictures):
        picture[:24, 4 * step : 4 * step + 24] = 230, 200, 20
    return pictures


def played(path):
    """Each frame's time, and its pixels as a player shows them."""
    with av.open(str(path)) as video:
        return zip(
            *(
                (
                    round(1000 * frame.time),
                    np.rot90(frame.to_ndarray(format="rgb24"), frame.rotation // 90),
                )
                for frame in video.decode(video=0)
            ),
            strict=True,
        )


@pytest.mark.parametrize(("size", "rotation"), [((64, 96), 0), ((64, 96), -90), ((51, 75), 180)])
def test_the_overlay_keeps_timing_and_rotation(tiny, tmp_path, size, rotation):
    source = write_video(tmp_path / "a: b.mp4", frames(size), TIMES, rotation)
    (record,) = fcnkit("predict", tiny, source, "-o", tmp_path, "--json").json["results"]
    (times, overlays), (_, originals) = played(record["overlay"]), played(source)
    assert (list(times), record["frames"]) == (TIMES, len(TIMES))
    assert originals[0].shape[:2] == (size[::-1] if rotation == -90 else size)
    expected = [result.overlay() for result in Segmenter(tiny).batch(originals)]
    assert np.abs(np.array(overlays, int) - expected).mean() < 5


def test_a_cut_short_video_is_reported_and_the_rest_are_done(tiny, tmp_path):
    whole = write_video(tmp_path / "whole.mp4", frames(), TIMES, movflags="faststart")
    (tmp_path / "short.mp4").write_bytes(whole.read_bytes()[:-60])
    (tmp_path / "text.mp4").write_text("no video")
    done = fcnkit("predict", tiny, tmp_path, "-o", tmp_path / "out", "--json", status=1).json
    assert len(done["failed"]) == 2
    assert [path.name for path in (tmp_path / "out").iterdir()] == ["whole.overlay.mp4"]


def test_a_stream_url_and_its_secrets(tiny, tmp_path):
    write_video(tmp_path / "a.mp4", frames(), TIMES, movflags="faststart")
    handler = partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        handler.func.log_message = lambda *_: None
        threading.Thread(target=server.serve_forever, daemon=True).start()
        urls = [
            f"http://me:secret@127.0.0.1:{server.server_port}/{name}.mp4?key=secret"
            for name in "ab"
        ]
        done = fcnkit("predict", tiny, *urls, "-o", tmp_path, "--seconds", 0.5, "--json", status=1)
        server.shutdown()
    assert done.json["results"][0]["frames"] == 5
    assert "secret" not in done.out + done.err


def test_ctrl_c_keeps_what_a_camera_gave(tiny, tmp_path, monkeypatch):
    from fcnkit.data import video
    from fcnkit.workflows import predict_video

    class Camera(video.Video):
        """A file in the place of the device."""

        def __init__(self, _):
            super().__init__(str(write_video(tmp_path / "a.mp4", frames(), TIMES)))
            self.is_live = self.is_endless = True

        def frames(self):
            yield video.Frame(frames()[0], Fraction(0))
            raise KeyboardInterrupt

    monkeypatch.setattr(predict_video, "Video", Camera)
    for _ in range(2):
        fcnkit("predict", tiny, 0, "-o", tmp_path / "out")
    assert [next(played(path)) for path in (tmp_path / "out").iterdir()] == [(0,), (0,)]


def test_what_counts_as_live(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "2024").mkdir()
    sources = ["0", "/dev/video9", "rtsp://camera/a", "2024", "a.mp4", "concat:a|b"]
    assert [is_live(each) for each in sources] == [True] * 3 + [False] * 3
    assert shown_name("rtsp://me:p@ss@camera/a?token=1") == "rtsp://camera/a"


@pytest.mark.parametrize("suffix", ["mp4", "mkv", "avi"])
def test_whole_files_pass_and_cut_ones_do_not(tmp_path, suffix):
    pictures = [noise((64, 96), seed) for seed in range(30)]
    options = {"movflags": "faststart"} if suffix == "mp4" else {}
    path = write_video(tmp_path / f"a.{suffix}", pictures, range(0, 1200, 40), **options)
    assert len(list(Video(str(path)).frames())) == 30
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 2 // 3])
    with pytest.raises(InputError, match=r"cut short|cannot read"):
        list(Video(str(path)).frames())


def test_a_trimmed_or_mirrored_file_plays_as_in_a_player(tmp_path):
    trimmed = write_video(tmp_path / "a.mp4", frames(), range(-120, 200, 40))
    assert len(list(Video(str(trimmed)).frames())) == 5
    mirrored = write_video(tmp_path / "b.mp4", frames(), TIMES, mirrored=True)
    assert (
        np.abs(next(Video(str(mirrored)).frames()).pixels - frames()[0, :, ::-1].astype(int)).mean()
        < 3
    )


def test_tags_that_are_not_utf8_do_no_harm(tmp_path):
    path = write_video(tmp_path / "v.mp4", np.zeros((3, 32, 32, 3), np.uint8), [0, 40, 80])
    assert b"VideoHandler" in path.read_bytes()
    path.write_bytes(path.read_bytes().replace(b"VideoHandler", b"Vid\xe9oHandler"))
    with closing(Video(str(path))) as video:
        assert len(list(video.frames())) == 3
