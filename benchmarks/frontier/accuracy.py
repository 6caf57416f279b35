"""Each entrant's mIoU on all of `val`, kept beside its file."""

import hashlib
import json
import subprocess
from collections.abc import Callable
from functools import cache
from pathlib import Path

from benchmarks.frontier.data import LabelledSet
from benchmarks.frontier.peers import Peer, script_of
from fcnkit import Segmenter
from fcnkit.core.confusion import Confusion
from fcnkit.core.files import SCRATCH, write_bytes
from fcnkit.data.dataset import read_for_scoring
from fcnkit.data.options import DataOptions
from fcnkit.measure.accuracy import Scores


def peer_miou(peer: Peer, data: LabelledSet) -> float:
    def score() -> float:
        script, confusion = script_of(peer, data), Confusion(len(data.classes))
        for image, truth in sorted(data.val, key=lambda example: example[1].shape):
            confusion.add(truth, script(image))
        return confusion.miou

    return _kept(peer.score_file(data), [*map(_hash_of, peer.files(data))], score)


def our_miou(path: Path, data: LabelledSet) -> float:
    def score() -> float:
        segment = Segmenter(path)
        split = read_for_scoring(DataOptions(data.root), "val", segment.spec).splits["val"]
        return Scores.over(segment, split).accuracy.miou

    return _kept(path.with_suffix(".miou.json"), [_hash_of(path), _code_version()], score)


def _kept(record: Path, key: list[str], score: Callable[[], float]) -> float:
    stored = json.loads(record.read_text()) if record.exists() else {}
    if stored.get("key") != key:
        stored = {"key": key, "miou": score()}
        write_bytes(record, json.dumps(stored).encode(), SCRATCH)
    return stored["miou"]


@cache
def _hash_of(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()


@cache
def _code_version() -> str:
    """Of the package as committed, and of any change to it since."""
    commands = (["rev-parse", "HEAD:fcnkit"], ["diff", "HEAD", "--", ":/fcnkit"])
    here = Path(__file__).parent
    answers = [subprocess.check_output(["git", *words], cwd=here) for words in commands]
    return hashlib.sha256(b"".join(answers)).hexdigest()
