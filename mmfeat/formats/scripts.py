"""The script files of HTK and CNTK, which list feature files.

A line is ``path``, ``name=path`` or ``name=path[first,last]``, with both rows included. The key is the name, or
else the path's file name, less its suffix. A path that starts with ``.../`` is from the script's folder.
"""

from __future__ import annotations

import os
import re

from ..errors import FormatError
from ..storage.source import Source
from .listing import BOM, EXACT, MAX_KEY
from .lists import MAX_LOCATION, ListBuilder, ParsedList, names_a_file, text_lines

# A folder may be named like lang=en, but a name that stands for a file has a suffix or no folder.
_LINE = re.compile(
    rb"""["']?(?:(?P<name>[^\s=/]+|[^\s=]+\.\w+)=["']?)?(?P<path>[^\0-\x1f]+?)["']?"""
    rb"""(?:\[ ?(?P<first>\d{1,17}) ?, ?(?P<last>\d{1,17}) ?\])?["']?"""
)
_MALFORMED = re.compile(rb"\[\d*(?:,|\Z)|[=\]]\Z")
_SUFFIX = re.compile(rb"(?<=[^/])\.[A-Za-z][A-Za-z\d]{0,7}\Z")
_HTK_FILE = re.compile(rb"\.(?:htk|mfc|mfcc|plp|fbk|fea|chunk)\Z", re.IGNORECASE)


def sniff(head: bytes, path: str) -> bool:
    """Whether the first line is a script's. That of a Kaldi table has a space after its key."""
    text = re.split(rb"[\r\n]", head.removeprefix(BOM).lstrip(), maxsplit=1)[0].strip()
    if not (line := _LINE.fullmatch(text)):
        return False
    target, is_one_word = line["path"], len(text.split()) == 1
    if line["first"]:
        return is_one_word or bool(line["name"])
    if is_one_word and (_HTK_FILE.search(target) or target.startswith((b".../", b"...\\"))):
        return True
    if not (line["name"] or _HTK_FILE.search(target) or path.lower().removesuffix(".gz").endswith(".scp")):
        return False
    return (is_one_word and b"/" in target) or names_a_file(os.fsdecode(target), path)


def parse(source: Source) -> ParsedList:
    builder = ListBuilder()
    for number, text in text_lines(source, MAX_LOCATION):
        line = _LINE.fullmatch(text)
        if not line or _MALFORMED.search(line["path"]):
            raise FormatError(
                f"{source.path}: line {number} is not like path, name=path or name=path[first,last]: {text[:80]!r}"
            )
        # CNTK's own corpora were listed on Windows.
        path = line["path"].replace(b"\\", b"/") if line["path"].startswith(b"...\\") else line["path"]
        key = _SUFFIX.sub(b"", line["name"] or os.path.basename(path))
        first, last = (-1, -1) if line["first"] is None else (int(line["first"]), int(line["last"]))
        if first > last:
            raise FormatError(
                f"{source.path}: line {number} has the range [{first},{last}], which runs backward"
            )
        if not 0 < len(key) <= MAX_KEY:
            raise FormatError(f"{source.path}: line {number} has no name, or one of over {MAX_KEY} bytes")
        builder.add(key, path, (first, last, -1, -1 if first < 0 else EXACT))
    return builder.finish()
