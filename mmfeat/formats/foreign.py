"""Files that are mistaken for features, and what to call them when they are refused."""

from __future__ import annotations

import os
import re

from ..errors import FormatError, option
from .listing import BOM

FST_MAGIC = b"\xd6\xfd\xb2\x7e"
_UNPACK = "unpack it, or compress it with gzip instead"
_BY_MAGIC = {
    b"MATLAB ": "a MATLAB file, which mmfeat does not read",
    b".MAT ": "a Lush matrix in text form, which mmfeat does not read",
    b"\x89HDF\r\n": "an HDF5 file, which mmfeat does not read",
    FST_MAGIC: "a lattice or FST, which mmfeat does not read",
    b"\xfd7zXZ\0": f"compressed with xz; {_UNPACK}",
    b"\x28\xb5\x2f\xfd": f"compressed with zstd; {_UNPACK}",
    b"version https://git-lfs": "a Git LFS pointer; fetch the real file with git lfs pull",
    b"/annex/objects/": "a git-annex pointer; fetch the real file with git annex get",
    **{b"BZh%d1AY" % level: f"compressed with bzip2; {_UNPACK}" for level in range(1, 10)},
    **{b"\x80%c" % protocol: "a pickle, which mmfeat never loads" for protocol in range(2, 6)},
    **dict.fromkeys((b"\xff\xfe", b"\xfe\xff"), "UTF-16 text; save it as UTF-8"),
}
_JSON = re.compile(rb"""(?:\[\s*)*\{\s*["'}]|\[\s*["']""")
# A symbol table may start with <eps> or <s>, so only the tags that open a page count.
_WEB_PAGE = re.compile(rb"<(?:!doctype|!--|\?xml|(?:html|head|body|title|meta|script|error)[\s>])", re.I)
_WEB_ERROR = re.compile(
    rb"(?:[45]\d\d:? )?(?:\w+ )?(?:not found|forbidden|unauthorized|access denied|bad gateway)\.?\s*", re.I
)
# As NumPy's savetxt writes a row.
_ROW_OF_REALS = re.compile(rb"\s*-?\d+\.\d{3,}(?:e[-+]\d+)?(?:\s+-?\d+\.\d+(?:e[-+]\d+)?)+\s*")
_PATH_WITH_SPACES = re.compile(rb"\.{0,2}/[^\s.]*(?: [^\s/]\S*)+\.[A-Za-z]\w{0,4}\s*")
_NAME = re.compile(rb"[^\s\[]+\r?")
_PATH = re.compile(rb"\s*[^\s\[]*(?:/|\.[A-Za-z]\w{0,4})[^\s\[/.]*\s*")


def refuse_by_name(path: str, head: bytes) -> None:
    """Raise if the first bytes are the magic number of something that mmfeat does not read."""
    for magic, what in _BY_MAGIC.items():
        if head.startswith(magic):
            raise FormatError(f"{path}: the file is {what}")


def _is_list_of_names(lines: list[bytes], path: str) -> bool:
    """Kaldi puts a space after every key, also that of an empty record."""
    is_path = (_PATH.fullmatch(line) or _PATH_WITH_SPACES.fullmatch(line) for line in lines)
    if all(_NAME.fullmatch(line) for line in lines) or all(is_path):
        return True
    first = os.fsdecode(lines[0].strip())  # A path with spaces looks like a key and a value.
    folders = "", os.path.dirname(path)
    return " " in first and any(os.path.isfile(os.path.join(folder, first)) for folder in folders)


def refuse_other_text(path: str, head: bytes) -> None:
    """Raise for text that is no table, though nearly any lines can be read as keys and words."""
    text = head.removeprefix(BOM).lstrip()
    refuse_by_name(path, text)
    # The last line may be unfinished, unless it is the only one.
    lines = [line for line in text.split(b"\n")[:-1] if line.strip()]
    if _JSON.match(text):
        what = "JSON"
    elif _WEB_PAGE.match(text):
        what = "a web page or XML, as a failed download leaves"
    elif _WEB_ERROR.fullmatch(text) and (text[:1].isdigit() or path.lower().endswith(".ark")):
        what = "a web server's error, as a failed download leaves"
    elif lines and all(map(_ROW_OF_REALS.fullmatch, lines)):
        what = "rows of numbers with no keys; load them with NumPy and save them as npy"
    elif lines and _is_list_of_names(lines, path):
        what = "a list of names or paths with nothing after them; an scp has a key before each path"
    else:
        return
    raise FormatError(
        f"{path}: the file is not an archive but {what} ({option('format', 'token')} reads lines as text)"
    )
