"""Plain-text tables."""

from collections.abc import Iterable, Sequence


def table(rows: Iterable[Sequence[object]], text_columns: int = 1) -> str:
    """The first columns are aligned left, and the rest, which hold numbers, right."""
    cells = [[str(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join(
        "  ".join(
            cell.ljust(width) if column < text_columns else cell.rjust(width)
            for column, (cell, width) in enumerate(zip(row, widths, strict=True))
        ).rstrip()
        for row in cells
    )
