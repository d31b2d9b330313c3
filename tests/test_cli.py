"""The command, as a process."""

import contextlib
import json
import os
import pty
import signal
import struct
import subprocess
import sys
import time
from pathlib import Path

import builders as b
import numpy as np
import pytest
from builders import python, reals, same, write_ark

import mmfeat

COMMAND = [sys.executable, "-m", "mmfeat"]
VALUES = {"b": reals(300, 2), "a": np.array([[1, 2.5], [np.float32(0.1), -4]], "f4")}


def run(line, status=0):
    done = subprocess.run(COMMAND + line.split(), capture_output=True, timeout=120)
    assert done.returncode == status and (status or not done.stderr), done.stderr.decode()
    return done


def output(line):
    return run(line).stdout.decode()


def on_a_terminal(*command):
    ours, theirs = pty.openpty()
    import termios

    termios.tcsetwinsize(theirs, (24, 80))
    subprocess.run(command, stdout=theirs, stderr=theirs, timeout=120)
    os.close(theirs)
    # One read gives only what the kernel has passed on so far. On Linux, the end is an error.
    shown = b""
    with contextlib.suppress(OSError):
        while more := os.read(ours, 1 << 16):
            shown += more
    os.close(ours)
    return shown.decode()


@pytest.fixture(autouse=True)
def archive(isolated):
    write_ark("a.ark", VALUES, "a.scp")


def hours(line):
    return json.loads(output(f"info --json {line}"))["hours"]


def test_info_uses_a_stated_frame_shift():
    Path("a.htk").write_bytes(struct.pack(">iihh", 14400, 250_000, 4, 9) + bytes(4 * 14400))
    assert hours("a.htk") == pytest.approx(0.1)
    assert hours("a.htk --frame-shift 0.05") == pytest.approx(0.2)
    Path("frame_shift").write_text("0.03\r\n")
    assert hours("a.scp") == pytest.approx(302 * 0.03 / 3600)


def test_a_message_keeps_the_users_text():
    done = subprocess.run([*COMMAND, "ls", "my text=1 salvage=True.ark"], capture_output=True, text=True)
    assert "my text=1 salvage=True.ark" in done.stderr


def test_verify_compares_the_columns_of_a_list():
    Path("in.lab").write_bytes(reals(5, 3).tobytes())
    Path("out.cmp").write_bytes(reals(4, 2).tobytes())
    Path("train.lst").write_text("u in.lab out.cmp\n")
    done = run("verify train.lst --raw inputs=float32,3 --raw labels=float32,2", 1)
    assert b"'u' has 5 rows of inputs and 4 of labels" in done.stdout


def test_index_ls_info_show():
    write_ark("c.ark", {"c": reals(1, 2)})
    assert not output("index a.ark c.ark --scp all.scp --jobs 2")
    assert Path("all.scp").read_text() == Path("a.scp").read_text() + "c c.ark:2\n" and os.path.exists(
        "c.ark.mmidx"
    )
    assert (
        output("ls a.scp") == "b 300x2 FM\na 2x2 FM\n" and output("ls a.ark --lengths --prefix a") == "a 2\n"
    )
    assert json.loads(output("ls c.ark --json")) == {
        "key": "c",
        "shape": [1, 2],
        "dtype": "float32",
        "codec": "FM",
    }
    info = json.loads(output("info a.ark --json"))
    assert (info["records"], info["frames"], info["widths"], info["sidecar_was"]) == (
        2,
        302,
        {"2": 2},
        "fresh",
    )
    assert info["hours"] == pytest.approx(3.02 / 3600) and "min 2, " in output("info a.scp")
    assert (
        output("show a.ark a") == "1.0 2.5\n0.1 -4.0\n" and output("show a.ark a --rows 1:") == "0.1 -4.0\n"
    )
    assert json.loads(output("show a.ark a --json"))["values"] == VALUES["a"].tolist()
    assert output("--version") == f"mmfeat {mmfeat.__version__}\n" and "examples:" in output("cat --help")


@pytest.mark.parametrize("case", b.PLAIN_CASES, ids=lambda case: case.name)
def test_looking_into_every_format(case, capsys):
    from mmfeat.cli import main

    source, key = [case.write(), *["--raw", "float32,4"] * bool(case.options)], next(iter(case.values))
    for line in ["info", *source], ["ls", *source], ["show", *source, key]:
        assert main(line) == 0 and capsys.readouterr().out
    assert main(["show", *source, key, "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["shape"] == list(case.values[key].shape)


def test_plots():
    image = pytest.importorskip("matplotlib.image")
    write_ark("w.ark", {"$w^": b.wave_record(reals(99, 2, dtype="i2"))})
    for line in "a.ark b --rows 10:200", "w.ark $w^":
        subprocess.run([*COMMAND, "show", *line.split(), "--plot", "out.png"], check=True)
        assert image.imread("out.png")[..., :3].std() > 0.05


@pytest.mark.parametrize(
    ("cols", "shown"), [("1", "2.5\n-4.0\n"), ("-1", "2.5\n-4.0\n"), (":1", "1.0\n0.1\n")]
)
def test_show_chooses_columns(cols, shown):
    assert output(f"show a.ark a --cols={cols}") == shown


def drawn(monkeypatch, array, *flags):
    """The first axes of the figure that `show --plot` saves."""
    from mmfeat.cli import main

    figures = []
    figure_type = pytest.importorskip("matplotlib.figure").Figure
    monkeypatch.setattr(figure_type, "savefig", lambda figure, *_, **__: figures.append(figure))
    write_ark("p.ark", {"u": array})
    assert main(["show", "p.ark", "u", "--plot", "out.png", *flags]) == 0
    return figures[0].axes[0]


def test_one_column_is_drawn_as_a_curve(monkeypatch):
    array = reals(30, 8)
    (curve,) = drawn(monkeypatch, array, "--cols", "5", "--rows", "10:").lines
    assert curve.get_xydata().tolist() == [[row, array[row, 5]] for row in range(10, 30)]


def test_a_column_of_another_scale_does_not_flatten_the_others(monkeypatch):
    array = reals(30, 8)
    array[:, 7] *= 1000
    (image,) = drawn(monkeypatch, array).images
    assert np.ptp(np.asarray(image.norm(image.get_array())), axis=1).min() > 0.9


def test_columns_of_one_scale_are_drawn_as_they_are(monkeypatch):
    array = reals(30, 8)
    assert np.array_equal(drawn(monkeypatch, array).images[0].get_array(), array.T)


@pytest.mark.parametrize(("lengths", "widths"), [((192, 192), {"192": 2}), ((5, 7), {})])
def test_info_gives_embeddings_a_width(lengths, widths):
    write_ark("x.ark", {f"u{i}": reals(length) for i, length in enumerate(lengths)})
    assert json.loads(output("info x.ark --json"))["widths"] == widths


def test_keys_with_slashes_become_subfolders():
    write_ark("s.ark", {"spk/book/u": VALUES["a"]})
    run("convert s.ark out/ --to npy")
    assert np.array_equal(np.load("out/spk/book/u.npy"), VALUES["a"])


@pytest.mark.parametrize("key", ["../u", "spk/../../u", "{here}/u"])
def test_no_key_leads_outside_the_output(key):
    write_ark("s.ark", {key.format(here=Path.cwd()): VALUES["a"]})
    run("convert s.ark out/ --to npy", 1)
    assert not list(Path().rglob("*.npy"))


def test_cat_feeds_kaldi(kaldi):
    assert b.read_plain_ark(
        kaldi("copy-feats", "ark:-", "ark:-", stdin=run("cat a.scp --io pread a").stdout)
    ).keys() == {"a"}
    Path("keys").write_bytes("\ufeffb x\r\n\r\na\r\n".encode())
    assert (
        kaldi("copy-feats", "ark:-", "ark:-", stdin=run("cat a.scp --text --keys keys").stdout)
        == Path("a.ark").read_bytes()
    )
    assert run("cat a.ark --compress 1").stdout == kaldi("copy-feats", "--compress", "ark:a.ark", "ark:-")


def test_cmvn_commands(kaldi):
    Path("utt2spk").write_text("a s\nb s\n")
    run("stats a.scp -o global_cmvn")
    run("stats a.scp --by utt2spk -o cmvn.ark --scp cmvn.scp")
    expected = kaldi("apply-cmvn", "--norm-vars", "global_cmvn", "ark:a.ark", "ark:-")
    for stats in "global_cmvn", "cmvn.scp --by utt2spk":
        run(f"convert a.scp n.ark --normalize {stats} --variance --overwrite")
        assert Path("n.ark").read_bytes() == expected
    assert json.loads(output("stats a.ark --json"))["count"] == 302 and output("stats a.ark").startswith(
        "count 302\nmean "
    )


def test_the_tts_job_is_two_commands():
    inputs, labels = reals(40, 3), reals(40, 2, dtype="f8")
    inputs[:, 2], labels[:, 0] = 0.99, labels[:, 0] > 2
    for key, rows in ("x", slice(25)), ("y", slice(25, None)):
        inputs[rows].tofile(f"{key}.lab"), labels[rows].tofile(f"{key}.cmp")
    Path("train.lst").write_text("x x.lab x.cmp\ny y.lab y.cmp\n")
    raw = "--raw inputs=float32,3 --raw labels=float64,2"
    run(f"stats train.lst {raw} --pin labels=0 -o train_cmvn.npz")
    run(f"convert train.lst out/train/ {raw} --normalize train_cmvn.npz")
    os.unlink("x.cmp")
    assert b"x.cmp" in run(f"verify train.lst {raw}", 1).stdout
    saved = np.load("train_cmvn.npz")
    assert list(saved) == ["mean_inputs", "stddev_inputs", "mean_labels", "stddev_labels"]
    np.testing.assert_allclose(saved["stddev_labels"], [1, labels[:, 1].std()])
    written = np.fromfile("out/train/cmp/y.cmp", "f4").reshape(-1, 2)
    np.testing.assert_allclose(
        written, ((labels - saved["mean_labels"]) / saved["stddev_labels"])[25:], atol=1e-6
    )
    assert (
        same(written[:, 0], labels[25:, 0].astype("f4"))
        and not np.fromfile("out/train/label/x.lab", "f4")[2::3].any()
    )


def test_verify():
    assert not output("verify a.scp")
    write_ark("a.ark", VALUES | {"a": VALUES["a"] * np.inf})
    assert json.loads(run("verify a.scp --json", 1).stdout)["kind"] == "nonfinite"


@pytest.mark.parametrize(
    ("line", "status", "message"),
    [
        ("ls absent.ark", 1, "no such file"),
        ("ls cut.ark", 1, "(--salvage keeps"),
        ("show a.ark aa", 1, "the nearest are 'a', 'b'"),
        ("show a.ark a --rows x", 2, "not like 100:300"),
        ("show a.ark a --plot absent/a.png", 1, ""),
        ("cat a.ark --keys absent", 1, "absent"),
        ("convert a.ark a.ark", 1, "--overwrite"),
        ("convert a.ark out/", 1, "npy"),
        ("index a.scp --scp b.scp", 1, "plain Kaldi archives"),
        ("index a.ark --scp cut.ark", 1, "would destroy"),
        ("ls a.ark --format hdf5", 1, "choose from"),
        ("stats a.ark --pin 9", 1, "cannot pin"),
        ("stats a.ark -o cut.ark", 1, "--overwrite"),
        ("stats a.ark -o ark:new.ark", 1, "give --by"),
        ("stats a.ark -o - --json", 1, "cannot both"),
        ("convert a.ark new.ark --keys=", 2, "'keys' is empty"),
        ("convert a.ark new.ark --normalize=", 2, "'normalize' is empty"),
        ("convert a.ark s3://bucket/new.ark", 1, "does not write to URLs"),
        ("cat - --keys /dev/stdin", 1, "cannot both"),
        ("ls a.ark --storage_options secret", 2, "arguments: --storage_options; see"),
        ("stats a.ark -o s.npy", 1, "Kaldi's form"),
        ("ls ark:-", 1, "save it to a file"),
        ("stats a.ark --jobs 0", 2, "--jobs"),
        ("", 2, "COMMAND"),
    ],
)
def test_errors_are_one_line(line, status, message):
    Path("cut.ark").write_bytes(Path("a.ark").read_bytes()[:-1])
    done = run(line, status)
    assert message in done.stderr.decode() and done.stderr.count(b"\n") == 1 and not done.stdout


def test_a_missing_extra_says_what_to_install():
    for module, code, extra in (
        (
            "matplotlib",
            "from mmfeat.cli import main; main(['show', 'a.ark', 'a', '--plot', 'a.png'])",
            "plot",
        ),
        (
            "distributed",
            "from mmfeat.cli import main; main(['stats', 'a.ark', '--scheduler', '127.0.0.1:1'])",
            "dask",
        ),
        ("torch", "import mmfeat.torch", "torch"),
        ("lhotse", "import mmfeat.lhotse", "lhotse"),
        ("soundfile", "open('a.flac', 'wb').write(b'fLaC' + bytes(40)); mmfeat.open('a.flac')", "audio"),
    ):
        assert f'".[{extra}]"' in python(f"sys.modules[{module!r}] = None; {code}", check=False).stderr


def test_a_closed_pipe_and_ctrl_c_end_quietly():
    write_ark("many.ark", {f"u{i}": reals(1) for i in range(50_000)})
    for stop, status in (
        (lambda process: process.stdout.close(), 141),
        (lambda process: process.send_signal(signal.SIGINT), 130),
    ):
        default = lambda: signal.signal(signal.SIGINT, signal.default_int_handler)  # noqa: E731
        with subprocess.Popen(
            [*COMMAND, "ls", "many.ark"], stdout=subprocess.PIPE, stderr=subprocess.PIPE, preexec_fn=default
        ) as process:
            process.stdout.readline()
            stop(process)
            if status == 130:
                process.stdout.read()
            assert process.stderr.read() == b"" and process.wait() == status


def test_kill_ends_the_workers_and_leaves_no_parts():
    Path("slow.scp").write_text("".join(f"{key} touch {key}.began; sleep 20 2>&- |\n" for key in "ab"))
    line = "convert slow.scp out/o.ark --split 2 --jobs 2 --allow-pipes"
    os.mkdir("out")
    with subprocess.Popen([*COMMAND, *line.split()], stdout=subprocess.PIPE) as process:
        while not (Path("a.began").exists() and Path("b.began").exists()):
            assert process.poll() is None
            time.sleep(0.05)
        assert os.listdir("out")
        process.terminate()
        # The workers hold the other end of this pipe too.
        assert process.communicate(timeout=15)[0] == b"" and process.returncode == 143
    assert not os.listdir("out")


def test_an_exported_scp_keeps_a_path_that_goes_up_from_a_link():
    os.makedirs("disk/exp")
    os.symlink("disk/exp", "exp")
    write_ark("disk/a.ark", {"b": reals(1, 1)})
    assert output("index exp/../a.ark --scp -") == "b exp/../a.ark:2\n"


def test_global_statistics_as_text():
    run("stats a.ark -o cmvn --text")
    assert Path("cmvn").read_text().split()[0] == "[" and mmfeat.load_stats("cmvn").count == 302


def test_terminals():
    np.savez("odd.npz", **{"\x1b[2Jkey\u202e": reals(1)})
    assert "\\x1b[2Jkey\\u202e" in on_a_terminal(*COMMAND, "ls", "odd.npz")
    assert "binary" in on_a_terminal(*COMMAND, "cat", "a.ark")
    code = "import mmfeat.progress as p, mmfeat.cli as c; p._DELAY = -1; c.main(['index', 'a.ark', '--format', 'ark'])"
    assert "%|" in on_a_terminal(sys.executable, "-c", code)


@pytest.mark.parametrize(
    ("line", "status", "message"),
    [
        ("cat - <&-", 1, "standard input: it is closed"),
        ("cat a.ark --keys - <&-", 1, "standard input: it is closed"),
        ("ls a.ark <&- >&-", 1, "Bad file descriptor"),
        ("cat a.ark >&-", 1, "Bad file descriptor"),
        ("convert a.ark - >&-", 1, "Bad file descriptor"),
        ("ls a.ark >/dev/full", 1, "No space left"),
        ("convert a.ark b.ark <&- >&-", 0, ""),
        ("index a.ark 2>&-", 0, ""),
        ("ls missing.ark 2>&-", 1, ""),
    ],
)
def test_a_closed_standard_stream_matters_only_if_it_is_used(line, status, message):
    done = subprocess.run(["sh", "-c", f'"$@" {line}', "sh", *COMMAND], capture_output=True, text=True)
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (status, "", bool(message))
    assert message in done.stderr


@pytest.mark.parametrize(
    "line", ["index a.ark --scp -", "index a.ark --scp /dev/stdout", "convert a.ark -", "stats a.ark -o -"]
)
def test_an_output_that_nobody_reads_ends_quietly(line):
    theirs, ours = os.pipe()
    os.close(theirs)
    done = subprocess.run(COMMAND + line.split(), stdout=ours, stderr=subprocess.PIPE)
    os.close(ours)
    assert (done.returncode, done.stderr) == (141, b"")


def test_a_command_that_stops_reading_is_an_error():
    write_ark("large.ark", {"a": reals(100_000, 2)})
    assert b"Broken pipe" in run("convert large.ark |true", 1).stderr
