"""Naming a URL without its secrets. Cameras take passwords in any part of one but the host."""

import re

# `Path` makes one slash of two. A single letter before the colon is a Windows drive.
_SCHEME = re.compile(r"([a-z][a-z0-9+.-]*)://+|^([a-z][a-z0-9+.-]+):/", re.IGNORECASE)
_LOGIN = re.compile(r"[^/\\:]+:[^/\\]*@")  # of a URL whose scheme was forgotten
_HOST = re.compile(r"\[[0-9a-f:.]+\]|[\w.-]*", re.IGNORECASE)


def is_url(text: str) -> bool:
    return bool(_SCHEME.search(text) or _LOGIN.match(text))


def shown_name(text: str) -> str:
    """Of a URL, only the scheme and the host. Any other text as it is."""
    if not is_url(text):
        return text
    found = _SCHEME.search(text)
    scheme = f"{found[1] or found[2]}://" if found else ""
    authority, *rest = re.split(r"[/?#]", text[found.end() if found else 0 :], maxsplit=1)
    _, has_login, address = authority.rpartition("@")
    host = next(_HOST.finditer(address))[0]
    if "@" in "".join(rest) and (has_login or "." not in host):
        host = "..."  # a password with a slash in it: what looks like the host may be a part of it
    return scheme + host
