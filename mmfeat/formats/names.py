"""What can be said of formats and file names without loading any format."""

from __future__ import annotations

import os

from ..urls import name_of

CONTAINERS = ("tar", "npz", "zip")


def split_name(path: str) -> tuple[str, str]:
    """A file's stem and its suffix in lower case, both as they would be without `.gz`."""
    name = name_of(path)
    stem, suffix = os.path.splitext(name[:-3] if name.lower().endswith(".gz") else name)
    return stem, suffix.lower()
