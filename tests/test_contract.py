"""What holds for every format, plain and gzipped, mapped and not."""

import gc
import io
import os
import pickle
import warnings
from pathlib import Path

import numpy as np
import pytest
from builders import BY_NAME, CASES, PLAIN_CASES, same
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

import mmfeat


@pytest.fixture(params=CASES, ids=lambda case: case.name)
def case(request):
    return request.param


@pytest.fixture(params=["auto", "mmap", "pread"])
def store(request, case):
    return mmfeat.open(case.write(), io=request.param, **case.options)


def test_keys_and_values(case, store):
    assert list(store) == list(case.values)
    assert len(store) == len(case.values)
    assert store.lengths.tolist() == [len(value) for value in case.values.values()]
    for position, ((key, expected), item) in enumerate(zip(case.values.items(), store.items(), strict=True)):
        assert store.key_at(position) == item[0] == key and key in store
        assert same(store[key], expected) and same(item[1], expected) and same(store.lazy(key), expected)
        assert store.info(key).shape == store.lazy(key).shape == expected.shape
        assert store.info(key).dtype == store[key].dtype
    assert "absent" not in store and store.get("absent") is None
    with pytest.raises(KeyError, match="absent"):
        store["absent"]
    assert Path(case.name).read_bytes() == case.data


def test_values_are_read_only_and_read_gives_your_own(case, store):
    for key, expected in case.values.items():
        for value in store[key], store[key, 1:], store[key, ::2], store.lazy(key)[...]:
            assert not isinstance(value, np.ndarray) or not value.flags.writeable
        own = store.read(key, 1, 3)
        assert type(own) is np.ndarray and same(own, expected[1:3])
        assert own.flags.writeable and own.flags.aligned and own.flags.c_contiguous and own.dtype.isnative
        own[...] = 1
        assert same(store[key], expected)
        out = np.empty(expected.shape, np.float64)
        assert store.read(key, out=out) is out
        # Text keeps its digits in float64, and these are only as many as float32 needs.
        is_text = store.info(key).codec.startswith("text")
        assert same(out.astype(expected.dtype), expected) if is_text else same(out, expected.astype("f8"))


@pytest.mark.parametrize("case", [case for case in PLAIN_CASES if case.is_view], ids=lambda case: case.name)
def test_views_are_memmaps_of_the_file(case):
    store = mmfeat.open(case.write(), **case.options)
    for key, expected in case.values.items():
        for view in (
            (store[key], store[key, 1:], store[key, -1:, ...], store[key, ..., 1:]) if expected.size else ()
        ):
            if view.size:
                assert type(view) is np.memmap and view.filename == os.path.abspath(case.name)
                assert np.shares_memory(view, store[key])
                lowest = view[tuple(0 if stride >= 0 else -1 for stride in view.strides)]
                assert np.fromfile(case.name, view.dtype, 1, offset=view.offset)[0] == lowest


def index_expressions(shape):
    rows = st.lists(st.integers(-shape[0], shape[0] - 1), max_size=5) if shape[0] else st.just([])
    fancy = st.one_of(rows, rows.map(lambda chosen: np.array(chosen, "i2")), arrays.arrays(bool, shape[:1]))
    rest = arrays.basic_indices(shape[1:], allow_newaxis=True).map(
        lambda index: index if isinstance(index, tuple) else (index,)
    )
    return st.one_of(
        arrays.basic_indices(shape, allow_newaxis=True),
        st.tuples(fancy, rest).map(lambda pair: (pair[0], *pair[1])),
        arrays.integer_array_indices(shape) if all(shape) else st.just(()),
        st.tuples(*(st.integers(-size - 2, size + 1) for size in shape)),
    )


@settings(max_examples=25)
@given(st.data())
def test_any_index_matches_numpy(case, store, data):
    key = data.draw(st.sampled_from(sorted(case.values)))
    index = data.draw(index_expressions(case.values[key].shape))
    parts = index if isinstance(index, tuple) else (index,)
    try:
        expected = case.values[key][index]
    except IndexError:
        with pytest.raises(IndexError):
            store[key, *parts]
    else:
        assert same(store[key, *parts], expected) and same(store.lazy(key)[index], expected)


def test_pickles_as_paths(case, store):
    again = pickle.loads(pickle.dumps(store.shard(0, 1)))
    assert list(again) == list(case.values)
    assert all(same(again[key], expected) for key, expected in case.values.items())


def test_values_outlive_the_store(case):
    with mmfeat.open(case.write(), **case.options) as store:
        values = dict(store.items())
    with pytest.raises(mmfeat.Error, match="closed"):
        store[next(iter(values))]
    del store
    gc.collect()
    os.unlink(case.name)
    assert all(same(values[key], expected) for key, expected in case.values.items())


def test_batch(case, store):
    for key, expected in case.values.items():
        data, lengths = store.batch([key, key], starts=[0, min(1, len(expected))], frames=3, pad=1)
        for row, count, part in zip(data, lengths, (expected[:3], expected[1:4]), strict=True):
            assert count == len(part) and same(row[:count], part) and (row[count:] == 1).all()


def test_streams(case):
    class Trickle(io.BytesIO):
        name = case.write()

        def read1(self, size=-1):
            return super().read1(1)

    options = case.options | (
        {"format": "htk"} if ".mfc" in case.name else {"format": "raw"} if "headed" in case.name else {}
    )
    for source, given_options in (case.name, case.options), (Trickle(case.data), options):
        items = list(mmfeat.stream(source, **given_options))
        assert [key for key, _ in items] == list(case.values)
        assert all(same(value, case.values[key]) for key, value in items)


def read_all(case, data, **options):
    return {
        key: np.array(value)
        for key, value in mmfeat.open(case.write(data), **case.options, **options).items()
    }


def is_another_whole_file(case, cut):
    """The cuts that docs/reliability.md lists as leaving a valid file, other than those between records."""
    name = case.name.removesuffix(".gz")
    size = cut if name == case.name else 30 * (cut == case.data.rindex(b"\x1f\x8b\x08"))
    last_line = BY_NAME[name].data[:size].rpartition(b"\n")[2]
    return (
        (name.endswith(".tar") and size >= len(BY_NAME[name].data) - 512)
        or (name == "utt.cmp" and size % 16 == 0)
        or (name == "headed.cmp" and size == 8 + 15 * 4)
        or (name == "ints.txt" and last_line.partition(b" ")[2].strip())
        or (name in ("ints.ark", "post.ark", "pairs.ark") and size in (9, 24))
    )


def test_a_cut_file_is_an_error_or_its_whole_records(case):
    for cut in range(len(case.data)):
        try:
            found = read_all(case, case.data[:cut])
        except mmfeat.FormatError as error:
            assert case.name in str(error)
            continue
        if not is_another_whole_file(case, cut):
            assert len(found) < len(case.values) or not case.data[cut:].strip(), cut
            assert all(map(same, found.values(), case.values.values())), cut


def test_salvage_keeps_the_whole_records(case):
    kept = 0
    for cut in range(1, len(case.data), 5):
        if is_another_whole_file(case, cut):
            continue
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            warnings.simplefilter("ignore", ResourceWarning)  # Earlier tests' garbage may be collected here.
            found = read_all(case, case.data[:cut], salvage=True)
        assert all(map(same, found.values(), case.values.values())), cut
        assert len(found) >= kept and len(caught) <= 1
        kept = len(found)
        if caught:
            with pytest.raises(mmfeat.FormatError):
                mmfeat.open(case.name, **case.options)
    assert kept >= len(case.values) - 1


@settings(max_examples=40)
@given(st.data())
def test_a_mutated_file_gives_values_or_our_error(case, data):
    mutated = bytearray(case.data)
    for _ in range(data.draw(st.integers(1, 3))):
        at = data.draw(st.integers(0, len(mutated) - 1))
        extreme = st.sampled_from([b"\xff\xff\xff\x7f", b"\xff\xff\xff\xff", b"\0\0\0\x80", b"\0\0\0\0"])
        new = data.draw(st.binary(min_size=1, max_size=4) | extreme)
        mutated[at : at + data.draw(st.sampled_from([0, len(new)]))] = new
    try:
        store = mmfeat.open(case.write(mutated), **case.options)
        for key, value in store.items():
            assert getattr(value, "shape", None) in (None, store.info(key).shape)
    except mmfeat.MissingExtraError:
        pass  # A mutated wave may claim a coding that needs the audio extra.
    except mmfeat.Error as error:
        assert case.name in str(error) and str(error).isprintable()
