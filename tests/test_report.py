"""The HTML report, in a real browser."""

import os
import shutil

import pytest
from playwright.sync_api import sync_playwright

from tests.helpers import edited, fcnkit

OFFLINE = ["--disable-background-networking", "--disable-component-update", "--disable-quic"]


@pytest.fixture(scope="module")
def browser():
    program = next(
        filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None
    )
    if not program:
        pytest.skip("there is no Chromium or Chrome on the PATH")
    is_root = hasattr(os, "geteuid") and os.geteuid() == 0
    with sync_playwright() as driver:
        yield driver.chromium.launch(
            executable_path=program, args=OFFLINE, chromium_sandbox=not is_root
        )


def opened(browser, path):
    page, requests = browser.new_page(viewport={"width": 900, "height": 700}), []
    page.on("request", lambda request: requests.append(request.url))
    page.goto(path.as_uri())
    assert [url for url in requests if not url.startswith("data:")] == [path.as_uri()]
    assert page.evaluate("[...document.images].every(image => image.naturalWidth > 0)")
    assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")
    return page


def test_trainings_report_has_curves_and_evals_figures(browser, demo_checkpoint):
    page = opened(browser, demo_checkpoint.with_suffix(".html"))
    scores = fcnkit("eval", demo_checkpoint, demo_checkpoint.parent / "shapes", "--json").json
    figures = [f"{scores[kind]['disc']:.1%}" for kind in ("iou", "precision", "recall")]
    assert page.locator("tr", has_text="disc").first.locator("td").all_inner_texts()[:3] == figures
    assert page.locator("polyline").first.bounding_box()["width"] > 200
    assert (page.locator("figure").count(), page.locator(".matrix td").count()) == (12, 16)


def test_names_stay_text(browser, tiny, shapes, tmp_path):
    names = ["<script>document.title = 1</script>", "<img src=x>", "a & 'b'", "café"]
    model = edited(tiny, tmp_path / "<b>.onnx", classes=names)
    fcnkit("eval", model, shapes, "--classes", ",".join(names), "--report", tmp_path / "r.html")
    page = opened(browser, tmp_path / "r.html")
    assert page.locator("th[scope=row]").all_inner_texts()[:4] == names
    assert page.title().startswith("<b>.onnx")
