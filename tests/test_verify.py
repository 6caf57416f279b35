"""Parity is a gate that can fail."""

import numpy as np
import pytest
from onnx import helper, numpy_helper

from fcnkit import ModelSpec
from fcnkit.measure.verification import CASES, answer_from
from fcnkit.models import Architecture
from fcnkit.runtime.parity import Answer, Parity
from tests.helpers import CLASSES, change_constant, edited, fcnkit, lively_checkpoint, nodes


@pytest.fixture(autouse=True)
def _smaller_large_case(monkeypatch):
    monkeypatch.setattr("fcnkit.measure.verification.LARGE", CASES[-1])


def score_layers(graph):
    biases = {each.name: list(each.dims) for each in graph.initializer}
    return [conv for conv in nodes(graph, "Conv") if biases[conv.input[2]] == [len(CLASSES)]]


def swapped_channels(graph):
    nodes(graph, "Transpose")[0].input[0] = "swapped"
    graph.initializer.append(numpy_helper.from_array(np.array([2, 1, 0]), "order"))
    cast = graph.node[0].output[0]
    graph.node.insert(1, helper.make_node("Gather", [cast, "order"], ["swapped"], axis=3))


def wrong_mean(graph):
    change_constant(graph, nodes(graph, "Sub")[0].input[1], lambda mean: 0 * mean + 127.5)


def align_corners(graph):
    for setting in nodes(graph, "Resize")[-1].attribute:
        if setting.name == "coordinate_transformation_mode":
            setting.s = b"align_corners"


def one_pixel_shift(graph):
    argmax = nodes(graph, "ArgMax")[0]
    scores, argmax.input[0] = argmax.input[0], "shifted"
    graph.initializer.append(numpy_helper.from_array(np.array([0, 0, 0, 1, 0, 0, 0, -1]), "pads"))
    graph.node.insert(len(graph.node) - 3, helper.make_node("Pad", [scores, "pads"], ["shifted"]))


def two_classes_swapped(graph):
    for name in (name for conv in score_layers(graph) for name in conv.input[1:]):
        change_constant(graph, name, lambda rows: rows[[0, 2, 1, 3, 4]])


def a_class_erased(graph):
    change_constant(graph, score_layers(graph)[0].input[2], lambda b: b - [0, 0, 0, 0, 1000])


FAULTS = [
    swapped_channels, wrong_mean, align_corners, one_pixel_shift, two_classes_swapped,
    a_class_erased,
]  # fmt: skip


def test_a_sound_model_passes(exported, exported_raw, checkpoint, shapes):
    for model in (exported, exported_raw):
        report = fcnkit(
            "verify", model, "--reference", checkpoint, "--images", shapes, "--json"
        ).json
        assert report["passed"]
        assert report["pixel_agreement"] > 0.9999
        assert (report["score_error"] is None) == (model == exported)
        assert "against its stored probes" in fcnkit("verify", model).out


@pytest.mark.parametrize("fault", FAULTS)
def test_planted_faults_fail(exported, checkpoint, tmp_path, fault):
    model = edited(exported, tmp_path / "faulty.onnx", fault)
    for reference in ([], ["--reference", checkpoint]):
        report = fcnkit("verify", model, *reference, "--json", status=1).json
        assert not report["passed"]
        assert "choice is clear" in report["faults"][0]
    assert "fails its probes" in fcnkit("build", model, "--engine", "cpu", status=1).err


def test_a_checkpoint_from_another_run_fails(exported, tmp_path):
    lively_checkpoint(Architecture(), seed=1).save(tmp_path / "other.pt")
    report = fcnkit("verify", exported, "--reference", tmp_path / "other.pt", status=1).out
    assert "other weights" in report
    assert "choice is clear" in report


def test_names_swapped_in_the_spec_fail(exported, checkpoint, tmp_path):
    model = edited(exported, tmp_path / "renamed.onnx", classes=CLASSES[::-1])
    assert "spec's classes" in fcnkit("verify", model, "--reference", checkpoint, status=1).out


def test_wrong_scores_fail_even_where_the_masks_are_right(exported_raw, checkpoint, tmp_path):
    def offset(graph):
        change_constant(graph, score_layers(graph)[0].input[2], lambda bias: bias + 0.1)

    model = edited(exported_raw, tmp_path / "offset.onnx", offset)
    report = fcnkit("verify", model, "--reference", checkpoint, "--json", status=1).json
    assert [fault[:14] for fault in report["faults"]] == ["scores are off"]


def gate(reference, masks, lead):
    parity = Parity(ModelSpec(["ground", "crack"]))
    leads = np.ones(reference.shape, np.float32)
    leads[:, 0] = lead  # in the first row; the rest is clear
    parity.add(Answer(reference, leads), masks)
    return parity


def test_a_rare_class_cannot_vanish_even_among_ties():
    reference = np.zeros((1, 500, 500), np.uint8)
    reference[0, 0, :50] = 1
    parity = gate(reference, 0 * reference, lead=0)
    assert parity.pixel_agreement == 0.9998
    assert parity.faults == ["IoU is under 99% for crack 0.0%"]


@pytest.mark.parametrize(("lead", "passes"), [(1e-6, True), (1e-3, False)])
def test_one_pixel_may_differ_only_at_a_tie(lead, passes):
    reference = (np.arange(10_000) % 2).astype(np.uint8).reshape(1, 100, 100)
    masks = reference.copy()
    masks[0, 0, 0] = 1
    assert (gate(reference, masks, lead).faults == []) == passes


def test_one_class_is_inconclusive():
    blank = np.zeros((1, 9, 9), np.uint8)
    assert "inconclusive" in gate(blank, blank, lead=1).faults[0]


def test_leads_are_the_gap_between_the_two_best_scores():
    scores = np.random.default_rng(0).normal(size=(2, 7, 5, 6)).astype(np.float32)
    ranked, answer = np.sort(scores, axis=1), answer_from(scores)
    largest = np.abs(scores).max(axis=(1, 2, 3))[:, None, None]
    assert np.array_equal(answer.masks, scores.argmax(axis=1))
    assert np.allclose(answer.leads, (ranked[:, -1] - ranked[:, -2]) / largest)
