"""The drop-in's submodules, against kaldiio's own."""

import io
import os
from pathlib import Path

import numpy as np
import pytest
from builders import reals

import mmfeat
import mmfeat.kaldiio as ours

peer = pytest.importorskip("kaldiio")

VALUES = {"m": reals(9, 3), "i": np.arange(3, dtype="i4"), "v": reals(4, dtype="f8"), "last": reals(1, 2)}


@pytest.mark.parametrize("module", ["matio", "utils", "highlevel"])
def test_every_public_name_is_where_kaldiio_has_it(module):
    names = [name for name in ours.__all__ if hasattr(getattr(peer, module), name)]
    assert all(getattr(getattr(ours, module), name) is getattr(ours, name) for name in names)
    assert set(getattr(ours, module).__all__) <= set(dir(getattr(peer, module)))


def test_the_version_is_that_of_the_interface():
    assert ours.__version__.split(".")[:2] == ["2", "18"]


@pytest.mark.parametrize(
    ("values", "options"),
    [
        (VALUES, {}),
        (VALUES, {"text": True}),
        (VALUES, {"write_function": "numpy"}),
        ({"a": reals(9, 3), "b": reals(2, 3)}, {"compression_method": 1}),
        ({"a": np.zeros((0, 0), "f4"), "b": reals(2, 3)}, {}),
        ({"a": (8000, reals(50, dtype="i2")), "b": (8000, reals(9, dtype="i2"))}, {}),
    ],
)
def test_a_pipe_is_read_a_record_at_a_time(values, options):
    peer.save_ark("a.ark", values, **options)
    found = {}
    with ours.open_like_kaldi("cat a.ark |", "rb") as pipe:
        while key := ours.matio.read_token(pipe):
            found[key] = ours.matio.read_kaldi(pipe)
    np.testing.assert_equal(found, dict(ours.load_ark("a.ark")))
    assert list(found) == list(values)


@pytest.mark.parametrize("key", VALUES)
@pytest.mark.parametrize(
    ("write", "read"), [("write_array", "read_matrix_or_vector"), ("write_array_ascii", "read_ascii_mat")]
)
def test_single_records_have_kaldiios_bytes_and_sizes(key, write, read):
    mine, theirs = io.BytesIO(), io.BytesIO()
    size = getattr(ours.matio, write)(mine, VALUES[key])
    assert size == getattr(peer.matio, write)(theirs, VALUES[key])
    assert mine.getvalue() == theirs.getvalue()
    value, size_read = getattr(ours.matio, read)(io.BytesIO(mine.getvalue() + b"next "), return_size=True)
    assert size_read == size
    assert np.allclose(value, VALUES[key])
    with pytest.raises(mmfeat.FormatError):
        getattr(ours.matio, read)(io.BytesIO(mine.getvalue()[:-3]))


def test_a_lazy_loader_loads_what_it_is_asked_for():
    loader = ours.utils.LazyLoader(str.upper)
    loader["key"] = "location"
    assert dict(loader) == {"key": "LOCATION"}


def test_the_writers_refuse_a_protected_archive_and_keep_its_scp():
    ours.save_ark("a.ark", VALUES, scp="a.scp")
    lines = Path("a.scp").read_text()
    os.chmod("a.ark", 0o444)
    with pytest.raises(mmfeat.FileError, match="write-protected"):
        ours.WriteHelper("ark,scp:a.ark,a.scp")
    with pytest.raises(mmfeat.FileError, match="write-protected"):
        ours.save_mat("a.ark", reals(2))
    assert Path("a.scp").read_text() == lines


def test_the_writers_add_to_a_descriptor_and_never_replace_its_file():
    ours.save_ark("a.ark", {"a": reals(2)})
    with open("a.ark", "ab") as file:
        ours.save_ark(f"/dev/fd/{file.fileno()}", {"b": reals(2)})
    assert list(dict(peer.load_ark("a.ark"))) == ["a", "b"]
