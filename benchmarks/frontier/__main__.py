"""Make the peers that are absent, race them against our models, and plot the result."""

import argparse
import json
from importlib.metadata import version
from pathlib import Path

from benchmarks.frontier import FRONTIER
from benchmarks.frontier.accuracy import our_miou, peer_miou
from benchmarks.frontier.data import LabelledSet
from benchmarks.frontier.peers import FAMILIES, Peer, peers_of
from benchmarks.frontier.plot import plot
from benchmarks.frontier.race import our_files, race_on, typical_images
from benchmarks.frontier.ratios import OURS, OURS_UNLABELLED, Match, Point, matches
from fcnkit.core.files import SCRATCH, write_bytes
from fcnkit.measure.machine import describe_machine

LIBRARIES = ("openvino", "nncf", "onnxruntime")


def make_and_score(data: LabelledSet, peers: list[Peer]) -> None:
    for peer in peers:
        if not all(path.exists() for path in peer.files(data)):
            from benchmarks.frontier.prepare import prepare  # which takes seconds to import

            prepare(peer, data)
        print(f"{data.name}, {peer}: {peer_miou(peer, data):.1%}", flush=True)
    for path in our_files(data):
        print(
            f"{data.name}, {path.parent.name}/{path.stem}: {our_miou(path, data):.1%}", flush=True
        )


def print_table(title: str, results: list[Match]) -> None:
    def cells(point: Point) -> str:
        return f"{point.name} | {point.miou:.1%} | {point.ms:.2f}"

    print(f"\n{title}\n\n| peer | mIoU | ms | our fastest as accurate | mIoU | ms | ratio |")
    print("| --- | --: | --: | --- | --: | --: | --: |")
    for match in results:
        ours = f"{cells(match.ours)} | {match.ratio:.2f}x" if match.ours else "none | | |"
        print(f"| {cells(match.peer)} | {ours} |", flush=True)


def as_record(match: Match) -> dict[str, object]:
    ours = match.ours.name if match.ours else None
    return {"peer": match.peer.name, "ours": ours, "ratio": match.ratio, "verdict": match.verdict}


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, nargs="+", help="labelled sets, with train and val")
    parser.add_argument("--peers", nargs="+", choices=FAMILIES, default=list(FAMILIES))
    parser.add_argument("--ready", action="store_true", help="only peers that are already scored")
    parser.add_argument("--no-race", action="store_true", help="train and score, but time nothing")
    parser.add_argument("--json", type=Path, default=FRONTIER / "race.json")
    parser.add_argument("--plot", type=Path, default=FRONTIER / "race.png")
    return parser.parse_args()


def main() -> None:
    given, entered = arguments(), {}
    for root in given.data:
        data, peers = LabelledSet(root), peers_of(given.peers)
        if given.ready:
            absent = [peer for peer in peers if not peer.score_file(data).exists()]
            peers = [peer for peer in peers if peer not in absent]
            print(f"{data.name}, left out: {', '.join(map(str, absent)) or 'none'}")
        make_and_score(data, peers)
        entered[root] = peers
    if given.no_race:
        return
    machine = describe_machine() | {name: version(name) for name in LIBRARIES}
    print(machine)
    points, records = {}, {}
    for root, peers in entered.items():
        data = LabelledSet(root)
        images = typical_images(data)
        points[data.name] = raced = race_on(data, peers, images)
        records[data.name] = {
            "image_size": images[0].shape[:2],
            "points": [point._asdict() for point in raced],
        }
        for group in (OURS, OURS_UNLABELLED):
            if group == OURS or any(point.group == group for point in raced):
                results = matches(raced, group)
                print_table(f"{data.name}, {group}", results)
                records[data.name][group] = [*map(as_record, results)]
    report = json.dumps({"machine": machine, "sets": records}, indent=1)
    write_bytes(given.json, report.encode(), SCRATCH)
    plot(points, given.plot)
    print(f"\nwrote {given.json} and {given.plot}")


if __name__ == "__main__":
    main()
