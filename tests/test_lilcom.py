"""The lilcom decoder, against lilcom itself."""

from pathlib import Path

import numpy as np
import pytest
from builders import reals, same
from hypothesis import given
from hypothesis import strategies as st

import mmfeat

lilcom = pytest.importorskip("lilcom")


def opened(data, name="a.llc"):
    Path(name).unlink(missing_ok=True)
    Path(name).write_bytes(data)
    return mmfeat.open(name)


@pytest.mark.parametrize("shape", [(1,), (300,), (1, 1), (70, 13), (9, 1), (7, 5, 4), (3, 2, 1, 4)])
@pytest.mark.parametrize("scale", [0, 1e-3, 1, 1e4, 1e9])
def test_the_very_bits(shape, scale):
    values = reals(*shape) * np.float32(scale)
    for axis in range(values.ndim):
        values = values.cumsum(axis)
    values[2:5] = 0
    for tick_power, regress in (-8, True), (-5, True), (2, False):
        data = lilcom.compress(values, tick_power, regress and scale < 1e9)  # Its regression would overflow.
        store, expected = opened(data), lilcom.decompress(data)
        assert same(store["a"], expected)
        assert same(store["a", 3:6], expected[3:6])


def test_it_is_known_by_its_content():
    assert opened(lilcom.compress(reals(5, 3)), "a.bin").info("a").codec == "lilcom"


def test_every_cut_is_an_error():
    data = lilcom.compress(reals(6, 3))
    for cut in range(len(data)):
        with pytest.raises(mmfeat.FormatError, match=r"a\.llc"):
            opened(data[:cut])["a"]


def test_bytes_after_the_stream_are_an_error():
    with pytest.raises(mmfeat.FormatError, match="do not end where its bytes do"):
        opened(lilcom.compress(reals(6, 3)) * 2)["a"]


def test_a_few_bytes_cannot_claim_a_huge_shape():
    with pytest.raises(mmfeat.FormatError, match=r"claims the shape \(17000000,\) in \d\d bytes"):
        opened(lilcom.compress(np.zeros(17_000_000, "f4"), do_regression=False))


def test_a_chunky_file_points_to_its_manifest():
    with pytest.raises(mmfeat.FormatError, match="open its Lhotse manifest"):
        opened(lilcom.compress(reals(6, 3)), "a.lca")


@given(st.integers(2, 60), st.binary(min_size=1, max_size=8))
def test_changed_bits_give_the_stated_shape_or_our_error(at, new):
    data = bytearray(lilcom.compress(reals(10, 4)))
    data[at : at + len(new)] = new
    try:
        store = opened(data)
        assert store["a"].shape == store.info("a").shape
    except mmfeat.FormatError as error:
        assert "a.llc" in str(error)
