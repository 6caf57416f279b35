import http.server
import json
import subprocess
import sys
import threading
from contextlib import closing
from fractions import Fraction
from functools import partial

import av
import numpy as np
import pytest
from PIL import Image

from fcnkit import InputError, Segmenter
from fcnkit.core.urls import shown_name
from fcnkit.data.video import Format, Frame, Video, is_live
from fcnkit.data.video_writer import recorder
from fcnkit.runtime.regions.specks import without_specks
from fcnkit.workflows.tiny_model import noise
from tests.helpers import edited, fcnkit, write_video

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


def test_each_frame_has_a_record_and_on_request_a_mask(tiny, tmp_path):
    source = write_video(tmp_path / "a.mp4", frames(), TIMES)
    fcnkit("predict", tiny, source, "-o", tmp_path / "plain")
    assert not list(tmp_path.rglob("*.png"))
    fcnkit("predict", tiny, source, "-o", tmp_path, "--format", "png", "--min-area", 30)
    records = list(map(json.loads, (tmp_path / "a.jsonl").read_text().splitlines()))
    assert [(each["frame"], 1000 * each["time"]) for each in records] == list(enumerate(TIMES))
    for record, result in zip(records, Segmenter(tiny).batch(played_frames(source)), strict=True):
        result.mask[:] = without_specks(result.mask, 30)
        assert np.array_equal(Image.open(tmp_path / f"a.masks/{result.index:06}.png"), result.mask)
        assert record["areas"] == {name: share for name, share in result.areas.items() if share}
        assert [(each["name"], each["area"], *each["box"]) for each in record["regions"]] == [
            (each.name, each.area, *each.box) for each in result.regions()
        ]


def test_the_overlay_has_a_legend_of_the_classes_in_view(tiny, tmp_path):
    picture = np.full((160, 320, 3), (30, 60, 120), np.uint8)
    source = write_video(tmp_path / "a.mp4", [picture], [0])
    fcnkit("predict", tiny, source, "-o", tmp_path)
    ((overlay,), result) = played_frames(tmp_path / "a.overlay.mp4"), Segmenter(tiny)(picture)
    differs = np.abs(overlay - result.overlay().astype(int)).max(axis=2) > 20
    assert differs[-20:, :30].mean() > 0.5
    assert not differs[:130].any()
    assert not differs[:, 64:].any()
    swatch = result.spec.palette[result.mask[0, 0]]
    assert np.abs(overlay[-12, 12] - np.array(swatch)).max() < 20


def played_frames(path):
    return list(played(path))[1]


def test_a_cut_short_video_is_reported_and_the_rest_are_done(tiny, tmp_path):
    whole = write_video(tmp_path / "whole.mp4", frames(), TIMES, movflags="faststart")
    (tmp_path / "short.mp4").write_bytes(whole.read_bytes()[:-60])
    (tmp_path / "text.mp4").write_text("no video")
    done = fcnkit("predict", tiny, tmp_path, "-o", tmp_path / "out", "--json", status=1).json
    assert len(done["failed"]) == 2
    assert {path.name for path in (tmp_path / "out").iterdir()} == {
        "whole.overlay.mp4",
        "whole.jsonl",
    }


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
    from fcnkit.workflows.predict import video as predict_video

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
    assert [next(played(path)) for path in (tmp_path / "out").glob("*.mp4")] == [(0,), (0,)]
    assert [len(path.read_text().splitlines()) for path in tmp_path.glob("out/*.jsonl")] == [1, 1]


def test_what_counts_as_live(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "2024").mkdir()
    sources = ["0", "/dev/video9", "rtsp://camera/a", "2024", "a.mp4", "concat:a|b"]
    assert [is_live(each) for each in sources] == [True] * 3 + [False] * 3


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


@pytest.mark.parametrize(
    ("codec", "pixels", "settings"),
    [("mjpeg", "yuvj420p", {}), ("mpeg4", "yuv420p", {}), ("libx264", "yuv420p", {"bf": "0"})],
)
def test_an_avis_dropped_frames_keep_their_time(tiny, tmp_path, codec, pixels, settings):
    with av.open(str(tmp_path / "gaps.avi"), "w") as container:
        stream = container.add_stream(codec, 25, settings)
        context = stream.codec_context
        context.height, context.width, context.pix_fmt = 64, 96, pixels
        for image, time in zip(frames(), [0, 1, 2, 50, 51, 75, 76, 90], strict=True):
            frame = av.VideoFrame.from_ndarray(image, format="rgb24")
            frame.pts, frame.time_base = time, Fraction(1, 25)
            container.mux(stream.encode(frame))
        container.mux(stream.encode(None))
    fcnkit("predict", tiny, tmp_path / "gaps.avi", "-o", tmp_path)
    times, _ = played(tmp_path / "gaps.overlay.mp4")
    assert times == (0, 40, 80, 2000, 2040, 3000, 3040, 3600)


def test_an_avi_with_b_frames_plays_evenly(tmp_path):
    path = write_video(tmp_path / "a.avi", frames(), range(0, 320, 40))
    with closing(Video(str(path))) as video:
        assert [frame.time for frame in video.frames()] == [Fraction(n, 25) for n in range(8)]


def test_a_recording_plays_while_it_is_written(tmp_path):
    """So it does after a kill, which leaves what the file holds at that moment."""
    path, times = tmp_path / "live.mp4", [*TIMES, *range(820, 2000, 40)]
    with recorder(path, Format(Fraction(25), 64, None)) as write:
        for time in times:
            write(Frame(noise((64, 96), time), Fraction(time, 1000)))
        so_far, _ = played(path)
    assert list(so_far) == times[: len(so_far)]
    assert so_far[-1] >= times[-1] - 300
    assert list(next(played(path))) == times


@pytest.mark.skipif(sys.platform == "win32", reason="a size limit stands in for a full disk")
def test_a_full_disk_leaves_a_recording_that_plays_to_its_end(tmp_path):
    program = """
import itertools, resource, sys, numpy as np
from fractions import Fraction
from pathlib import Path
from fcnkit.data.video_writer import Format, Frame, recorder
resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))
with recorder(Path(sys.argv[1]), Format(Fraction(25), 64, None)) as write:
    for number in itertools.count():
        noise = np.random.default_rng(number).integers(0, 256, (64, 96, 3), np.uint8)
        write(Frame(noise, Fraction(number, 25)))
"""
    command = [sys.executable, "-B", "-c", program, tmp_path / "live.mp4"]
    assert (
        "InputError: cannot write" in subprocess.run(command, capture_output=True, text=True).stderr
    )
    assert len(next(played(tmp_path / "live.mp4"))) >= 7
    assert 50_000 < (tmp_path / "live.mp4").stat().st_size < 100_000


@pytest.mark.parametrize(
    ("url", "shown"),
    [
        ("rtsp://me:p@ss@camera:554/a?token=1", "rtsp://camera"),
        ("http://10.0.0.2/v.ts?user=me@example.com&password=SECRET", "http://10.0.0.2"),
        ("rtsp://10.0.0.2/user=admin&password=SECRET", "rtsp://10.0.0.2"),
        ("rtsp://10.0.0.2;password=SECRET", "rtsp://10.0.0.2"),
        ("srt://[::1]:9000?passphrase=SECRET", "srt://[::1]"),
        ("rtsp://me:SEC/RET@camera/a", "rtsp://..."),
        ("rtsp://me:S@EC.R#ET@camera/a", "rtsp://..."),
        ("rtsp:/me:SECRET@camera/a", "rtsp://camera"),
        ("me:SECRET@camera/a", "camera"),
        ("C:/photos/a@2x.png", "C:/photos/a@2x.png"),
        ("photos/12:30@home.png", "photos/12:30@home.png"),
    ],
)
def test_only_a_urls_scheme_and_host_are_shown(url, shown):
    assert shown_name(url) == shown


@pytest.mark.parametrize(
    "url", ["sftp://me:SECRET@camera/a", "rtsp:/camera/SECRET", "me:SECRET@camera/a"]
)
def test_a_misplaced_or_mistyped_url_is_not_echoed(tiny, tmp_path, url):
    """None of these is ever opened."""
    for arguments in (
        ["predict", tiny, url, "-o", tmp_path],
        ["predict", url, tmp_path, "-o", tmp_path],
        ["predict", tiny, tmp_path, "-o", tmp_path, "--seconds", url],
        ["check", url],
        [url],
    ):
        done = fcnkit(*arguments, status=2)
        assert "camera" in done.err
        assert "SECRET" not in done.out + done.err
    with pytest.raises(InputError, match="is a URL") as refusal:
        Segmenter(tiny, "cpu")(url)
    assert "SECRET" not in str(refusal.value)


def test_a_16_bit_video_follows_the_models_range(tiny, tmp_path):
    grey = frames()[0, ..., 0]
    with av.open(str(tmp_path / "thermal.mkv"), "w") as container:
        stream = container.add_stream("ffv1", 25)
        context = stream.codec_context
        context.height, context.width, context.pix_fmt = 64, 96, "gray16le"
        frame = av.VideoFrame.from_ndarray(29000 + grey * np.uint16(8), format="gray16le")
        container.mux([*stream.encode(frame), *stream.encode(None)])
    thermal = edited(tiny, tmp_path / "m.onnx", value_range=(29000, 29000 + 8 * 255))
    fcnkit("predict", thermal, tmp_path / "thermal.mkv", "-o", tmp_path)
    _, (overlay,) = played(tmp_path / "thermal.overlay.mp4")
    assert np.abs(overlay - Segmenter(tiny)(grey).overlay().astype(int)).mean() < 5
    refusal = fcnkit("predict", tiny, tmp_path / "thermal.mkv", "-o", tmp_path, status=2)
    assert "narrow band" in refusal.err
