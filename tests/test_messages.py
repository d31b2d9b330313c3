"""A message names options in Python's words or as flags, and never changes the user's text."""

import json
import pickle
import warnings
from pathlib import Path

import pytest

import mmfeat
from mmfeat import kaldiio
from mmfeat.errors import Message, either, marked, option, warn

TEXT = f"my text=1.ark: pass {option('allow_pipes', True)}, {option('keys')} or {option('root', 'a b')}"
IN_PYTHON = "my text=1.ark: pass allow_pipes=True, keys= or root='a b'"
AS_FLAGS = "my text=1.ark: pass --allow-pipes, --key-by or --root 'a b'"


def warned(text):
    with warnings.catch_warnings(record=True, action="always", category=mmfeat.MmfeatWarning) as caught:
        warn(text)
    return caught[0].message


@pytest.mark.parametrize(
    "carry", [mmfeat.UsageError, mmfeat.MissingKeyError, mmfeat.MissingFileError, warned, Message]
)
def test_both_wordings_survive_pickling(carry):
    carried = pickle.loads(pickle.dumps(carry(TEXT)))
    assert str(carried) == IN_PYTHON
    assert "\\x00" not in repr(carried)
    assert Message(carried).for_command_line() == AS_FLAGS


def test_an_error_can_be_stored_and_quoted():
    note = json.loads(json.dumps(marked(mmfeat.FormatError(TEXT))))
    outer = mmfeat.FormatError(f"{either('Python', 'shell')}: {note}")
    assert str(outer) == f"Python: {IN_PYTHON}"
    assert Message(outer).for_command_line() == f"shell: {AS_FLAGS}"


@pytest.mark.parametrize(
    "url",
    [
        "http://me:my SECRET@host/a.ark",
        "http://host/a.ark?name=a b&sig=SECRET",
        "HTTP://host/a.ark?sig=SECRET",
    ],
)
def test_credentials_that_are_typed_loosely_stay_out_of_messages(url):
    assert str(mmfeat.FileError(f"{url}: it is gone")).lower() == "http://host/a.ark: it is gone"


@pytest.mark.parametrize("content", [b"a missing.ark:2\n", b"a x.ark:2\na x.ark:2\n", b"a\n"])
@pytest.mark.parametrize(
    "read",
    [
        mmfeat.stats,
        lambda source: list(mmfeat.stream(source)),
        lambda source: kaldiio.load_scp(source.removeprefix("scp:"))["a"],
    ],
)
def test_a_piped_list_goes_by_its_command(content, read):
    Path("a.scp").write_bytes(content)
    with pytest.raises(mmfeat.Error) as raised:
        read("scp:cat a.scp |")
    assert "mmfeat-" not in str(raised.value) and "cat a.scp |" in str(raised.value)


def test_a_mapping_is_not_named_by_its_temporary_file():
    with pytest.raises(mmfeat.MissingKeyError, match=r"^the mapping: "):
        mmfeat.convert({"a": [1.0]}, "out.ark", keys=["b"])
