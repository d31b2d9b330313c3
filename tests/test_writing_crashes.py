"""No sequence of opens, kills, interrupts and full disks loses a record."""

import contextlib
import gc
import itertools
import linecache
import os
import resource
import shutil
import sys
import tarfile
import tempfile
import weakref
from pathlib import Path

import numpy as np
import pytest
from builders import python
from hypothesis import Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, precondition, rule, run_state_machine_as_test

import mmfeat

pytestmark = pytest.mark.filterwarnings("ignore::mmfeat.MmfeatWarning")

EVERY = object()
OUTPUTS = {
    "ark": ("a.ark", {"scp": "a.scp"}),
    "text": ("a.ark", {"text": True}),
    "npz": ("a.npz", {}),
    "folder": ("out/", {"format": "npy"}),
}


def value_of(key):
    return np.full((2, 3), int(key[1:]) + 0.5, "f4")


def add(out, *keys):
    for key in keys:
        out[key] = value_of(key)


def finished(path):
    store = mmfeat.open(path) if os.path.exists(path) and (os.path.isfile(path) or os.listdir(path)) else {}
    assert all(np.array_equal(store[key], value_of(key)) for key in store)
    return set(store)


@contextlib.contextmanager
def room_for(nbytes):
    before, had_no_bytecode = resource.getrlimit(resource.RLIMIT_FSIZE), sys.dont_write_bytecode
    sys.dont_write_bytecode = True  # Or an import leaves a cut .pyc file, which breaks later processes.
    resource.setrlimit(resource.RLIMIT_FSIZE, (nbytes, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
        sys.dont_write_bytecode = had_no_bytecode


@contextlib.contextmanager
def at_line(number, action):
    """Call `action` before the line of that `number` among those that the writing code runs."""
    lines, before = itertools.count(), sys.gettrace()

    def trace(frame, event, _):
        code = frame.f_code
        if not any(part in code.co_filename for part in ("mmfeat/write/", "atomic", "sorteddict")):
            return None
        # A tracer is also called on the way out of a `with`, where Python handles no signal.
        if event == "line" and not linecache.getline(code.co_filename, frame.f_lineno).strip().startswith(
            "with "
        ):
            if number is EVERY or next(lines) == number:
                action()
        return trace

    sys.settrace(trace)
    try:
        yield
    finally:
        sys.settrace(before)


def interrupt():
    raise KeyboardInterrupt


class Runs(RuleBasedStateMachine):
    """A user's runs on one output. `done` is the finished output, and `runs` are the unfinished ones."""

    def __init__(self, path, options):
        super().__init__()
        os.chdir(tempfile.mkdtemp(dir=self.home))
        self.path, self.options = path, options
        self.out, self.done, self.runs = None, set(), []
        self.names = map("k{}".format, itertools.count())

    def teardown(self):
        if self.out is not None:
            self.abort()
        self.open(resume=True, room=None)
        self.close()

    def stop(self):
        self.out = None
        if not self.runs[-1]:
            self.runs.pop()
        assert finished(self.path) == self.done

    @precondition(lambda self: self.out is None)
    @rule(resume=st.booleans(), room=st.none() | st.integers(0, 200))
    def open(self, resume, room):
        with (
            room_for(resource.RLIM_INFINITY if room is None else room),
            contextlib.suppress(mmfeat.FileError),
        ):
            self.out = mmfeat.Writer(self.path, resume=resume, **self.options)
        if self.out is None:
            assert room is not None
            return
        if not (resume and self.runs):
            self.runs.append(set(self.done) if resume else set())
        # A folder keeps its old files, so a resumed run may count them too.
        spare = self.done if self.path.endswith("/") else set()
        assert set(self.out) - spare == self.runs[-1] - spare
        assert self.runs[-1] <= set(self.out)

    @precondition(lambda self: self.out is not None)
    @rule(count=st.integers(1, 3), room=st.none() | st.integers(0, 300), line=st.none() | st.integers(0, 60))
    def write(self, count, room, line):
        keys = list(itertools.islice(self.names, count))
        with contextlib.suppress(mmfeat.FileError, KeyboardInterrupt):
            with room_for(resource.RLIM_INFINITY if room is None else room), at_line(line, interrupt):
                self.out.write_many(keys, list(map(value_of, keys))) if count > 1 else add(self.out, *keys)
            self.runs[-1].update(keys)
        self.runs[-1].update(key for key in keys if key in self.out)
        self.out.write_many([], [])

    @precondition(lambda self: self.out is not None)
    @rule()
    def abort(self):
        self.out.abort()
        self.forget_an_idle_folder()
        self.stop()

    @precondition(lambda self: self.out is not None)
    @rule(torn=st.sampled_from([b"", b"k"]))
    def die(self, torn):
        """Dropping a writer does what a kill does: it closes the descriptor and nothing else."""
        writer, self.out = weakref.ref(self.out), None
        # An error's traceback may hold it in a cycle, of any age. A full collection is too slow to make each time.
        for generation in range(3):
            if writer() is not None:
                gc.collect(generation)
        assert writer() is None
        if not self.path.endswith("/"):
            with open(self.path + ".partial", "ab") as file:
                file.write(torn)
        self.forget_an_idle_folder()
        self.stop()

    def forget_an_idle_folder(self):
        if self.path.endswith("/") and self.runs[-1] <= self.done:
            self.runs[-1].clear()

    @precondition(lambda self: self.out is not None)
    @rule()
    def close(self):
        self.out.close()
        self.done = self.runs[-1] | (self.done if self.path.endswith("/") else set())
        self.out, self.runs = None, []
        assert finished(self.path) == self.done
        if "scp" in self.options:
            assert finished("a.scp") == self.done


@pytest.mark.parametrize("output", OUTPUTS)
def test_no_sequence_loses_a_record(output, tmp_path):
    Runs.home = tmp_path
    run_state_machine_as_test(
        lambda: Runs(*OUTPUTS[output]),
        settings=settings(max_examples=40, stateful_step_count=25, phases=[Phase.generate]),
    )


@pytest.mark.parametrize("output", OUTPUTS)
@pytest.mark.parametrize("first", ["finished", "unfinished"])
def test_a_kill_at_any_line_loses_nothing(output, first):
    """The files before each line of a mistaken open and a resumed run are what a kill there would leave."""
    path, options = OUTPUTS[output]
    os.mkdir("live")
    os.chdir("live")
    out = mmfeat.Writer(path, **options)
    add(out, "k1", "k2")
    out.close() if first == "finished" else out.abort()
    states, safe = {}, {"k1", "k2"}

    def copy_state():
        state = tuple(sorted((str(each), each.is_file() and each.read_bytes()) for each in Path().rglob("*")))
        if state not in states:
            states[state] = shutil.copytree(".", f"../{len(states)}"), set(safe)

    with at_line(EVERY, copy_state):
        mmfeat.Writer(path, **options).abort()
        with mmfeat.Writer(path, resume=True, **options) as out:
            add(out, "k3")
            safe.add("k3")
    assert len(states) > 4
    for folder, expected in states.values():
        os.chdir(folder)
        mmfeat.Writer(path, resume=True, **options).close()
        assert expected <= finished(path)


@pytest.mark.parametrize("output", OUTPUTS)
@pytest.mark.parametrize("many", [False, True])
def test_ctrl_c_at_any_line_of_a_write_leaves_a_writer_that_closes(output, many):
    path, options = OUTPUTS[output]
    for line in itertools.count():
        shutil.rmtree("out", ignore_errors=True)
        with mmfeat.Writer(path, **options) as out:
            add(out, "k1")
            try:
                with at_line(line, interrupt):
                    out.write_many(["k2"], [value_of("k2")]) if many else add(out, "k2")
            except KeyboardInterrupt:
                add(out, "k3")
            else:
                break
        assert {"k1", "k3"} <= set(out) == finished(path)
        assert finished(options.get("scp", path)) == set(out)
    assert line > 10


@pytest.mark.parametrize("first", ["finished", "unfinished"])
def test_a_resumed_mistake_keeps_the_larger_work(first):
    for keys in ["k1", "k2", "k3"], ["k4"]:
        out = mmfeat.Writer("a.ark")
        add(out, *keys)
        out.close() if first == "finished" and keys[1:] else out.abort()
    with pytest.warns(mmfeat.MmfeatWarning, match="a.ark.kept.partial"):
        mmfeat.Writer("a.ark", resume=True).close()
    os.rename("a.ark.kept.partial", "kept.ark")
    assert finished("kept.ark") == {"k1", "k2", "k3"}


def test_a_run_is_not_resumed_over_a_later_output():
    mmfeat.Writer("a.ark").close()
    out = mmfeat.Writer("a.ark", resume=True)
    add(out, "k1")
    out.abort()
    Path("a.ark").write_text("later [ 1.5 ]\n")
    with pytest.raises(mmfeat.UsageError, match="would destroy it"):
        mmfeat.Writer("a.ark", resume=True)


def test_a_finished_file_with_no_last_newline_keeps_its_last_record():
    Path("a.txt").write_text("a 1 2\nb 3 4")
    with mmfeat.Writer("a.txt", text=True, resume=True) as out:
        out["c"] = [5, 6]
    assert Path("a.txt").read_text() == "a 1 2\nb 3 4\nc 5 6 \n"


def test_a_constructor_that_fails_frees_its_lock():
    Path("a.ark").write_bytes(b"k \0BFV \4\7\0\0\0cut")
    with pytest.raises(mmfeat.FormatError, match="cannot resume") as held:
        mmfeat.Writer("a.ark", resume=True)
    mmfeat.Writer("a.ark").close()
    assert held.traceback


@pytest.mark.parametrize(
    "ending", ["os.kill(os.getpid(), 9)", "os.fork() or sys.exit(); os.wait(); out.close()"]
)
def test_thousands_of_tiny_records_are_safe_once_written(ending):
    code = "out = mmfeat.Writer('a.ark')\nfor i in range(3000): out[f'u{i}'] = np.ones(9, 'f4')\n"
    python(code + ending, check=False)
    with mmfeat.Writer("a.ark", resume=True) as out:
        assert len(out) == 3000


@pytest.mark.parametrize(
    ("path", "format"),
    [
        ("killed.ark", None),
        ("killed.npz", None),
        ("killed/", "npy"),
        ("mistake.ark", None),
        ("full.ark", None),
    ],
)
def test_what_version_0_1_0_left_is_resumed(path, format):
    with tarfile.open(Path(__file__).parent / "data" / "partials-0.1.0.tar.gz") as left:
        left.extractall(filter="data")
    with mmfeat.Writer(path, format=format, resume=True) as out:
        add(out, "k9")
    assert list(mmfeat.open(path)) == ["k0", "k1", "k2", "k9"]
    assert np.array_equal(mmfeat.open(path)["k0"], value_of("k0"))


@pytest.mark.parametrize("text", [False, True])
def test_an_archive_is_not_resumed_as_an_npz(text):
    writer = mmfeat.Writer("a.dat", text=text)
    writer["a"] = np.ones((2, 2), "f4")
    writer.abort()
    with pytest.raises(mmfeat.FormatError, match="another format"):
        mmfeat.Writer("a.dat", format="npz", resume=True)
    with mmfeat.Writer("a.dat", text=text, resume=True) as resumed:
        assert "a" in resumed
