"""The pip command that adds one of fcnkit's extras, however fcnkit itself was installed.

It never names fcnkit: that is not on PyPI, where the name could be anyone's.
"""

import re
import shlex
import sys
from importlib import metadata
from pathlib import Path

_ROOT = Path(__file__).resolve().parents[2]
_OF_AN_EXTRA = re.compile(r"""(.*?)\s*(?:;|\sand)\s*extra\s*==\s*["']([\w-]+)["']""")


def pip_command(extra: str) -> str:
    if (_ROOT / "pyproject.toml").is_file() and (_ROOT / "cli.py").is_file():  # a checkout
        return f"`pip install -e {_quoted(f'{_ROOT}[{extra}]')}`"
    try:
        requirements = _requirements(extra, metadata.requires("fcnkit") or [])
    except metadata.PackageNotFoundError:
        requirements = []
    if not requirements:
        return f'`pip install ".[{extra}]"` in the fcnkit checkout'
    return f"`pip install {' '.join(map(_quoted, requirements))}` (fcnkit's extra [{extra}])"


def _requirements(extra: str, listed: list[str]) -> list[str]:
    """With fcnkit's references to its own extras written out."""
    found: list[str] = []
    for match in filter(None, map(_OF_AN_EXTRA.fullmatch, listed)):
        if match[2] == extra:
            own = re.match(r"fcnkit\[(.*?)\]", match[1])
            inner = [_requirements(each, listed) for each in own[1].split(",")] if own else None
            found += [each for some in inner for each in some] if inner else [match[1]]
    return list(dict.fromkeys(found))


def _quoted(word: str) -> str:
    if sys.platform == "win32":
        return '"{}"'.format(word.replace('"', "'"))
    return shlex.quote(word)
