"""Split lists, class files and the --classes option."""

from pathlib import Path

from fcnkit.runtime.errors import InputError
from fcnkit.runtime.spec import check_class_count, check_class_names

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
    lines = [line.strip() for line in text.splitlines() if line.strip()]
    for line in lines:
        if not line.replace("\xa0", " ").isprintable():
            raise InputError(
                f"{path} has the line {line[:60]!r}, with a tab or an invisible character; "
                "save it as UTF-8 with one plain name a line"
            )
    return lines


def read_class_file(path: Path) -> tuple[str, ...]:
    names = tuple(read_lines(path))
    if names[:1] == ("__ignore__",):  # labelme's labels.txt lists void first, with no id
        names = names[1:]
    if comment := next((name for name in names if name.startswith("#")), None):
        raise InputError(
            f"{path} has the line {comment!r}, which would be a class and shift the ids after it; "
            "keep only the names"
        )
    try:
        check_class_names(names)
    except InputError as error:
        raise InputError(f"{path} must hold one class name a line: {error}") from error
    return names


def parse_classes(option: str) -> int | tuple[str, ...]:
    """Read --classes: a count, names with commas, or a file with one name a line."""
    if option.strip().isdecimal():
        check_class_count(int(option))
        return int(option)
    if "," not in option or (len(option) < 255 and Path(option).is_file()):
        if not Path(option).is_file():
            raise InputError(
                f"--classes is {option!r}; it must be a count, names with commas, or a file"
            )
        return read_class_file(Path(option))
    names = tuple(name.strip() for name in option.split(","))
    check_class_names(names)
    return names
