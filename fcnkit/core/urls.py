"""Naming a URL without its secrets. Cameras take passwords in any part of one but the host."""

import re

# `Path` makes one slash of two. A single letter before the colon is a Windows drive.
_SCHEME = re.compile(r"([a-z][a-z0-9+.-]*)://+|^([a-z][a-z0-9+.-]+):/", re.IGNORECASE)
_HOST = re.compile(r"\[[0-9a-f:.]+\]|[\w.-]*", re.IGNORECASE)


def url_scheme(text: str) -> str | None:
    found = _SCHEME.search(text)
    return (found[1] or found[2]).lower() if found else None


def shown_name(text: str) -> str:
    """Of a URL, only the scheme and the host. Any other text as it is."""
    if not (found := _SCHEME.search(text)):
        return text
    authority, *rest = re.split(r"[/?#]", text[found.end() :], maxsplit=1)
    _, has_login, address = authority.rpartition("@")
    host = next(_HOST.finditer(address))[0]
    if "@" in "".join(rest) and (has_login or "." not in host):
        host = "..."  # a password with a slash in it: what looks like the host may be a part of it
    return f"{url_scheme(text)}://{host}"
