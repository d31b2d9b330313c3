"""Overlapping requests, reading ahead, gathering, and the decisions that take a clock."""

import errno
import itertools
import os
import threading
from pathlib import Path

import numpy as np
import pytest
from builders import reals, same, write_ark
from hypothesis import given
from hypothesis import strategies as st

import mmfeat
from mmfeat.storage import buffered, local, overlap, timing
from mmfeat.storage.gather import gather
from mmfeat.storage.source import MemorySource

DATA = np.random.default_rng(0).bytes(5 << 20)


def test_a_tight_loop_is_checked_at_intervals_and_any_other_every_time():
    def checks(step):
        now = [0.0]
        recheck, count = timing.Recheck(100, lambda: now[0]), 0
        for _ in range(1000):
            now[0] += step
            if recheck.is_due():
                recheck.passed()
                count += 1
        return count

    assert checks(step=200) == 1000
    assert 10 < checks(step=1) < 30


def test_long_work_has_waited_only_if_it_slept(monkeypatch):
    sleeps = [0]
    monkeypatch.setattr(timing, "_times_asleep", lambda: sleeps[0])
    timer = timing.WaitTimer(itertools.count().__next__)
    assert not timer.waited(0)
    sleeps[0] += 1
    timer.start()
    assert timer.waited(0) == 1
    sleeps[0] += 1
    assert not timer.waited(10**12)


def test_threads_are_used_only_once_a_task_has_waited(is_slow):
    meeting = threading.Barrier(8 if is_slow else 1, timeout=60)

    def task(number):
        if number:
            meeting.wait()
        return number, threading.get_ident()

    numbers, threads = zip(*overlap.overlapped(task, range(9)), strict=True)
    assert numbers == tuple(range(9))
    assert len(set(threads)) >= 8 if is_slow else set(threads) == {threading.get_ident()}


def test_an_error_comes_in_its_turn_and_leaves_nothing_running(is_slow):
    running, results = set(), []

    def task(number):
        running.add(number)
        try:
            return 1 // (number - 50)
        finally:
            running.remove(number)

    with pytest.raises(ZeroDivisionError):
        results.extend(overlap.overlapped(task, range(500)))
    assert len(results) == 50
    assert not running


def test_bytes_in_flight_are_bounded():
    taken = []
    tasks = (taken.append(number) or number for number in range(100))
    results = overlap.overlapped(abs, tasks, at_once=True, nbytes=lambda _: overlap.MAX_BYTES_IN_FLIGHT // 4)
    assert next(results) == 0
    assert len(taken) == 5


def test_a_pass_goes_on_in_a_forked_child():
    results = overlap.overlapped(abs, range(200), at_once=True)
    next(results)
    if not (child := os.fork()):
        os._exit(list(results) != list(range(1, 200)))
    assert os.waitpid(child, 0)[1] == 0


@given(
    st.lists(
        st.tuples(st.sampled_from([-50, 0, 9, 5000, 900_000, 2_500_000]), st.integers(0, 3 << 20)), max_size=9
    )
)
def test_a_scan_sees_the_bytes_however_it_hops(is_slow, looks):
    source, start = buffered.Buffered(MemorySource("data", DATA)), 0
    for hop, nbytes in looks:
        start = max(0, start + hop)
        assert source.peek(start, nbytes) == DATA[start : start + nbytes]


@pytest.mark.parametrize("io", ["auto", "mmap"])
@pytest.mark.parametrize("count", [3, 2000])
def test_gathered_ranges_hold_their_bytes(is_slow, io, count):
    for number in range(3):
        Path(str(number)).write_bytes(DATA[number:])
    random, sources = (
        np.random.default_rng(1),
        [local.open_local(str(number), None, io) for number in range(3)],
    )
    files, starts = random.integers(0, 3, count), random.integers(0, len(DATA) - 999, count)
    stops = starts + random.integers(1, 900, count)
    buffer, positions = gather(sources.__getitem__, files, starts, stops, near=500, threads=2)
    for file, start, stop, position in zip(files, starts, stops, positions, strict=True):
        assert buffer[position : position + stop - start] == DATA[file + start : file + stop]


@pytest.mark.parametrize("shape", [(8,), (700, 20)])
@pytest.mark.parametrize("source", ["*.ark", "all.scp"])
def test_every_way_of_reading_many_gives_the_same_on_slow_storage(is_slow, source, shape):
    values = {f"u{i:03}": reals(*shape, seed=i) for i in range(90)}
    for job in range(3):
        write_ark(f"{job}.ark", dict(list(values.items())[30 * job :][:30]), f"{job}.scp")
    Path("all.scp").write_text("".join(Path(f"{job}.scp").read_text() for job in range(3)))
    store, keys = mmfeat.open(source), list(values)[::-2]
    assert same(store.batch(keys)[0], [values[key] for key in keys])
    assert same(list(store.values()), list(values.values()))
    assert same([value for _, value in mmfeat.stream(source)], list(values.values()))
    assert store.lengths.tolist() == [shape[0]] * 90
    assert np.allclose(mmfeat.stats(store).mean, np.vstack(list(values.values())).mean(0), atol=1e-4)
    assert mmfeat.verify(source) == []


@pytest.mark.parametrize("code", [errno.ESTALE, errno.EIO])
@pytest.mark.parametrize("failures", [1, 99])
def test_a_failing_mount_gets_a_retry_and_then_an_error(monkeypatch, code, failures):
    write_ark("a.ark", {"small": reals(2, 2), "large": reals(500, 40)})
    store, left = mmfeat.open("a.ark"), [0]

    def failing(call):
        def attempt(*args):
            left[0] -= 1
            if left[0] >= 0:
                raise OSError(code, os.strerror(code))
            return call(*args)

        return attempt

    monkeypatch.setattr(local, "pread", failing(os.pread))
    monkeypatch.setattr(local, "preadv", failing(os.preadv))
    for key, value in ("small", reals(2, 2)), ("large", reals(500, 40)):
        left[0] = failures
        if failures == 1:
            assert same(store.read(key), value)
        else:
            with pytest.raises(mmfeat.FileError, match=f"a.ark: cannot read it: {os.strerror(code)}"):
                store.read(key)


def test_a_missing_archive_spoils_only_the_reads_that_need_it(is_slow):
    values = {f"u{i}": reals(300, 40, seed=i) for i in range(6)}
    for name, keys in ("a", list(values)[:3]), ("b", list(values)[3:]):
        with mmfeat.Writer(f"{name}.ark", scp=f"{name}.scp") as writer:
            writer.write_many(keys, [values[key] for key in keys])
    Path("all.scp").write_text(Path("a.scp").read_text() + Path("b.scp").read_text())
    os.remove("b.ark")
    store = mmfeat.open("all.scp")
    assert same(store.batch(["u2", "u0"])[0], np.stack([values["u2"], values["u0"]]))
    with pytest.raises(mmfeat.MissingFileError, match=r"b\.ark"):
        store.batch(["u0", "u4"])
    items = iter(store.items())
    assert all(same(value, values[key]) for key, value in itertools.islice(items, 3))
    with pytest.raises(mmfeat.MissingFileError, match=r"b\.ark"):
        next(items)


def test_a_read_that_only_lost_its_core_starts_no_threads(monkeypatch):
    Path("data").write_bytes(DATA)
    monkeypatch.setattr(local, "PATIENCE", -1.0)
    monkeypatch.setattr(timing.WaitTimer, "waited", lambda self, nbytes: 0)
    monkeypatch.setattr(local, "in_parts", None)
    starts, out = np.arange(20) * 100_000, bytearray(20)
    local.open_local("data", None, "auto").read_many(starts, np.ones(20, int), out, np.arange(20))
    assert out == DATA[:2_000_000:100_000]


@pytest.mark.parametrize(("step", "most"), [(1, 1.2), (40, 8)])
def test_an_unindexed_subset_fetches_no_more_than_a_guess_past_each_record(monkeypatch, step, most):
    write_ark("a.ark", {f"u{i:03}": reals(200, 50) for i in range(200)}, "a.scp")
    Path("some.scp").write_text("".join(Path("a.scp").read_text().splitlines(True)[::step]))
    asked, store = [], mmfeat.open("some.scp")
    monkeypatch.setattr(local.FileSource, "prefetch", lambda self, start, stop: asked.append(stop - start))
    store.prefetch(list(store)[:4])
    assert 4 * 40_000 <= sum(asked) <= most * 4 * 40_000


@pytest.mark.parametrize("size", [3, 192, 512, 2000])
def test_an_unindexed_embedding_takes_one_request(monkeypatch, size):
    vectors = {f"utt{i:02}": np.full(size, -i, "f4") for i in range(20)}
    write_ark("a.ark", vectors | {"longer": reals(size + 50)}, "a.scp")
    store, requests = mmfeat.open("a.scp"), []
    store.read("utt19"), store.read("utt18")
    monkeypatch.setattr(local, "pread", lambda *request: requests.append(request) or os.pread(*request))
    assert all(same(store.read(key), value) for key, value in vectors.items())
    assert len(requests) == len(vectors)
    assert same(store.read("longer"), reals(size + 50))
