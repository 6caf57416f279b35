"""The process that runs MNN: `python worker.py GRAPH.onnx THREADS INPUT OUTPUT...`.

It sends MNN's version once it is ready, then answers each array with the graph's outputs, all
pickled. It ends when its input does. It imports nothing of fcnkit, which need not be installed.
"""

import os
import pickle
import signal
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

_WINOGRAD_HINT = 3
_SMALL_TILES = 1  # its larger ones are off by 3e-4 of the largest score, which fails the fp32 gate


def load(graph: Path, threads: int, names: list[str]) -> tuple[str, Callable[[Any], list[Any]]]:
    import _tools  # the converter. Its public wrapper installs a package, and reports each use
    import MNN

    os.chdir(graph.parent)  # the converter leaves scratch files where it runs
    _tools.mnnconvert(["", "-f", "ONNX", "--modelFile", graph.name, "--MNNModel", "graph.mnn"])
    settings = {"backend": 0, "numThread": threads, "precision": 1}  # the CPU, in fp32
    runtime, expr = MNN.nn.create_runtime_manager((settings,)), MNN.expr
    runtime.set_hint(_WINOGRAD_HINT, _SMALL_TILES)
    network = MNN.nn.load_module_from_file(
        "graph.mnn", names[:1], names[1:], runtime_manager=runtime
    )
    os.chdir(graph.anchor)  # so that the folder can be deleted

    def run(tensor: Any) -> list[Any]:
        kind = expr.uint8 if tensor.dtype == "uint8" else expr.float
        outputs = network.forward([expr.const(tensor, tensor.shape, expr.NCHW, kind)])
        outputs = [expr.convert(each, expr.NCHW) for each in outputs]
        return [each.read().copy() for each in outputs]

    return MNN.version(), run


def main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the program that started this
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # MNN prints as it goes
    graph, threads, *names = sys.argv[1:]
    answer: object
    answer, run = load(Path(graph), int(threads), names)
    while True:
        pickle.dump(answer, answers, pickle.HIGHEST_PROTOCOL)
        answers.flush()
        answer = run(pickle.load(sys.stdin.buffer))


if __name__ == "__main__":
    main()
