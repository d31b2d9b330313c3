"""URLs as text: telling them from paths, joining them, and keeping their credentials out of sight."""

from __future__ import annotations

import os
import posixpath
import re

_SCHEME = r"[a-zA-Z][a-zA-Z0-9+.-]+://"
_ORIGIN = re.compile(_SCHEME + r"[^/?#]*")
_USER = re.compile(r"(?<=://)[^/\s]*:[^/\n]*@|(?:(?<=http://)|(?<=https://))[^/\s]*@", re.IGNORECASE)
# A query may hold spaces before its last field.
# A colon or a quote after the query belongs to the message around the URL.
_QUERY = re.compile(
    r"""(https?://[^?\n]*?)\?(?:(?:(?!://).)*&[\w-]+=)?\S*?(?=[:;,'")]*(?:\s|\Z))""", re.IGNORECASE
)


def is_url(path: str) -> bool:
    return "://" in path and _ORIGIN.match(path) is not None


def is_web(path: str) -> bool:
    """Whether it is a URL in which ``?`` starts a query, and ``%`` an escape."""
    return path.startswith(("http://", "https://"))


def origin_of(path: str) -> str:
    """A URL's scheme with its host or bucket. Empty for a path."""
    return found[0] if (found := _ORIGIN.match(path)) else ""


def without_query(path: str) -> str:
    return path.partition("?")[0] if is_web(path) else path


def without_user(text: str) -> str:
    return _USER.sub("", text)


def without_credentials(text: str) -> str:
    """The text with no password and no query in any of its URLs. A query may be a signature."""
    return _QUERY.sub(r"\1", without_user(text)) if "://" in text else text


def unescaped(path: str) -> str:
    """A web URL with its names as they are on the server. Anything else as it is."""
    if not is_web(path):
        return path
    from urllib.parse import unquote

    return unquote(without_query(path), errors="surrogateescape")


def name_of(path: str) -> str:
    """The name of the file that a path or a URL leads to."""
    return os.path.basename(unescaped(path))


def folder_of(path: str) -> str:
    return os.path.dirname(without_query(path))


def child_of(folder: str, name: str) -> str:
    """A relative path from a folder. If that is a URL, no name leads away from its host or bucket."""
    if not (origin := origin_of(folder)):
        return os.path.join(folder, name)
    if is_web(folder):
        from urllib.parse import quote

        name = quote(name, errors="surrogateescape")
    path = posixpath.normpath(f"/{without_query(folder)[len(origin) :]}/{name}")
    return f"{origin}/{path.lstrip('/')}"
