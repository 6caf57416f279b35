"""Reading the text files of a data set."""

from pathlib import Path

from fcnkit.core.errors import InputError

MAX_LIST_BYTES = 64 << 20


def read_lines(path: Path) -> list[str]:
    """The lines of a UTF-8 text file that are not blank, without the spaces around them."""
    try:
        if path.stat().st_size > MAX_LIST_BYTES:
            raise InputError(f"{path} is over {MAX_LIST_BYTES >> 20} MB; is it really a list?")
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text ({error.reason}); save it as UTF-8") from error
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}; check the path") from error
    lines = [line.strip().replace("\t", " ") for line in text.splitlines() if line.strip()]
    for line in lines:
        if not line.replace("\xa0", " ").isprintable():
            raise InputError(
                f"{path} has the line {line[:60]!r}, with an invisible character; "
                "save it as UTF-8 with one plain name a line"
            )
    return lines
