"""The HTML report: one file, with no script and no link out of it."""

import base64
import io
from collections.abc import Iterable, Mapping, Sequence
from html import escape
from pathlib import Path

import numpy as np
from PIL import Image

from fcnkit.core.files import write_bytes
from fcnkit.core.images.arrays import resize_image
from fcnkit.core.sizes import Size
from fcnkit.data.split import Split
from fcnkit.measure.accuracy import Scores
from fcnkit.report.pictures import CELL, tinted
from fcnkit.runtime.segmenter import Segmenter

SHOWN = 6  # best images, and as many worst
MAX_MATRIX_CLASSES = 60
_STYLE = """
body{font:15px/1.45 system-ui,sans-serif;max-width:70rem;margin:2rem auto;padding:0 1rem;
color:#1b1b1b;background:#fff}h1,p,figcaption{overflow-wrap:anywhere}
table{border-collapse:collapse}td,th{padding:.15rem .6rem;text-align:right}
th[scope=row]{text-align:left;font-weight:400;white-space:nowrap}
i{display:inline-block;width:.8em;height:.8em;margin-right:.4em;border:1px solid #888}
.wide{overflow-x:auto}.matrix td{padding:.15rem .3rem;font-size:12px;min-width:1.4rem}
.matrix th[scope=col]{writing-mode:vertical-rl;rotate:180deg;text-align:left;
font-weight:400;padding:.3rem 0}
.warning{background:#fff3d6;border-left:4px solid #d9640f;padding:.5rem .8rem}
figure{margin:0 0 1rem}figure img{max-width:32%;margin-right:1%}
svg{width:26rem;max-width:100%;font-size:11px}polyline{fill:none;stroke-width:2}
"""
_LINE_COLOURS = ("#1f6fb4", "#d9640f")

History = Sequence[Mapping[str, float]]


def write_report(
    path: Path,
    title: str,
    scores: Scores,
    split: Split,
    segment: Segmenter,
    history: History = (),
    remark: str = "",
    warnings: Sequence[str] = (),
) -> None:
    accuracy = scores.accuracy
    ranked = sorted(scores.by_image, key=scores.by_image.__getitem__)
    count = min(SHOWN, -(-len(ranked) // 2))
    parts = [
        '<!doctype html><html lang="en"><meta charset="utf-8">',
        '<meta name="viewport" content="width=device-width">',
        f"<title>{escape(title)}</title><style>{_STYLE}</style><h1>{escape(title)}</h1>",
        f"<p>mIoU <b>{accuracy.miou:.1%}</b>, pixel accuracy <b>{accuracy.pixel_accuracy:.1%}</b>, "
        f"over {accuracy.images} images. {escape(remark)}</p>",
        *(f"<p class=warning><b>Warning:</b> {escape(each)}</p>" for each in warnings),
    ]
    if history:
        parts += ["<h2>Training curves</h2>", _chart(history, {"loss": "loss"}, 1)]
        parts += [
            _chart(history, {"miou": "mIoU (%) on training crops", "val_miou": "on val"}, 100)
        ]
    parts += ["<h2>Classes</h2>", _class_table(scores, segment)]
    parts += ["<h2>Confusion matrix</h2>", _matrix(scores)]
    for heading, places in (("Best", ranked[::-1][:count]), ("Worst", ranked[:count])):
        parts += [f"<h2>{heading} images</h2><p>Image, prediction and truth.</p>"]
        parts += [_figure(split, place, scores.by_image[place], segment) for place in places]
    kind = "training report" if history else "evaluation report"
    write_bytes(path, "\n".join([*parts, "</html>"]).encode(errors="replace"), kind)


def _chart(history: History, lines: Mapping[str, str], factor: float) -> str:
    series = {
        label: [(each["epoch"], factor * each[key]) for each in history if key in each]
        for key, label in lines.items()
    }
    top, last = max(y for points in series.values() for _, y in points) or 1, len(history)
    parts = ['<path d="M40 24V184H400" fill="none" stroke="#888"/>']
    parts += [
        f'<text x="36" y="{188 - 160 * share}" text-anchor="end">{top * share:.3g}</text>'
        for share in (0, 0.5, 1)
    ]
    parts += [f'<text x="400" y="200" text-anchor="end">epoch {last}</text>']
    for number, (label, points) in enumerate(series.items()):
        colour = _LINE_COLOURS[number]
        places = [(round(40 + 360 * x / last, 1), round(184 - 160 * y / top, 1)) for x, y in points]
        path = " ".join(f"{x},{y}" for x, y in places)
        parts += [f'<polyline points="{path}" stroke="{colour}"/>']
        parts += [f'<circle cx="{x}" cy="{y}" r="2" fill="{colour}"/>' for x, y in places]
        if points:
            parts += [f'<text x="{40 + 180 * number}" y="14" fill="{colour}">{label}</text>']
    return f'<svg viewBox="0 0 410 206" role="img">{"".join(parts)}</svg>'


def _class_table(scores: Scores, segment: Segmenter) -> str:
    accuracy, rows = scores.accuracy, []
    totals = scores.confusion.counts.sum(axis=1).tolist()
    for name, colour, pixels in zip(scores.classes, segment.spec.palette, totals, strict=True):
        figures = (accuracy.iou, accuracy.precision, accuracy.recall)
        cells = [f"<td>{each[name]:.1%}" if name in each else "<td>-" for each in figures]
        swatch = f'<i style="background:rgb{colour}"></i>'
        rows.append(f"<tr><th scope=row>{swatch}{escape(name)}{''.join(cells)}<td>{pixels:,}")
    return _table(["class", "IoU", "precision", "recall", "true pixels"], rows)


def _matrix(scores: Scores) -> str:
    counts, unions = scores.confusion.counts, scores.confusion.unions
    labels = sorted(np.argsort(-unions)[: min(np.count_nonzero(unions), MAX_MATRIX_CLASSES)])
    rows = []
    for label in labels:
        shares = counts[label, labels] / max(counts[label].sum(), 1)
        cells = (
            f'<td style="background:rgba(31,111,180,{0.6 * share:.2f})">{100 * share:.0f}'
            if share >= 0.005
            else "<td>"
            for share in shares
        )
        rows.append(f"<tr><th scope=row>{escape(scores.classes[label])}{''.join(cells)}")
    headings = ["", *(scores.classes[label] for label in labels)]
    return (
        f"<p>Percent of each true class (rows) by predicted class (columns), for the {len(labels)} "
        f"commonest.</p>{_table(headings, rows, 'matrix')}"
    )


def _table(headings: Iterable[str], rows: Iterable[str], kind: str = "") -> str:
    head = "".join(f"<th scope=col>{escape(each)}" for each in headings)
    return f'<div class=wide><table class="{kind}"><tr>{head}{"".join(rows)}</table></div>'


def _figure(split: Split, place: int, miou: float, segment: Segmenter) -> str:
    image, truth = split[place]
    small = resize_image(image, Size(*truth.shape).shrunk(3 * CELL // 2))
    pictures = {
        "image": Image.fromarray(small),
        "prediction": tinted(small, segment(image).mask, segment.spec),
        "truth": tinted(small, truth, segment.spec),
    }
    tags = ""
    for text, picture in pictures.items():
        file = io.BytesIO()
        picture.save(file, "JPEG", quality=85)
        data = base64.b64encode(file.getvalue()).decode()
        tags += f'<img alt={text} src="data:image/jpeg;base64,{data}">'
    name = escape(split.samples[place].pair.image.name)
    return f"<figure>{tags}<figcaption>{name}: mIoU {miou:.1%}</figcaption></figure>"
