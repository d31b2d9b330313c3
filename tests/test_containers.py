"""tar and zip files, made and read back by webdataset, wids, Lhotse Shar, GNU tar and zipfile."""

import gzip
import io
import os
import subprocess
import tarfile
import zipfile
from pathlib import Path

import builders as b
import numpy as np
import pytest
from builders import npy, reals, same, tar

import mmfeat
from mmfeat.cli import main
from mmfeat.transforms import Splice

ARRAYS = {f"utt{i}": reals(5 + i, 4) for i in range(7)}


def opened(data, name="a.tar", **options):
    Path(name).write_bytes(data)
    return mmfeat.open(name, **options)


def holds(store, arrays):
    return list(store) == list(arrays) and all(same(store[key], value) for key, value in arrays.items())


@pytest.fixture
def shards():
    """The last of the three has a single sample."""
    webdataset = pytest.importorskip("webdataset")
    with webdataset.ShardWriter("shard-%d.tar", maxcount=3, verbose=0) as out:
        for key, value in ARRAYS.items():
            out.write({"__key__": key, "fbank.npy": value, "txt": f"{key} sagt ä\n"})
    return [f"shard-{i}.tar" for i in range(3)]


def test_the_one_column_of_arrays_is_taken(shards):
    assert holds(mmfeat.open("shard-*.tar"), ARRAYS)


def test_verify_reads_a_column_of_headerless_members():
    Path("a.tar").write_bytes(tar({"u.cmp": np.array([[1, 2, np.nan]], "f4").tobytes()}))
    assert [each.kind for each in mmfeat.verify("a.tar", column="cmp", raw=("float32", 3))] == ["nonfinite"]
    Path("b.tar").write_bytes(tar({"u.cmp": np.ones(3, "f4").tobytes()}))
    assert main(["verify", "b.tar", "--column", "cmp", "--raw", "float32:3"]) == 0


def test_a_lone_sample_has_the_same_key(shards):
    assert list(mmfeat.open(shards[-1])) == ["utt6"]


@pytest.mark.parametrize("source", ["shard-*.tar", ".", ["shard-0.tar", "shard-1.tar", "shard-2.tar"]])
def test_a_join_is_what_webdataset_reads(shards, source):
    import webdataset

    joined = mmfeat.open_joined(source)
    samples = list(webdataset.WebDataset(shards, shardshuffle=False).decode())
    assert list(joined.stores) == ["fbank.npy", "txt"]
    assert list(joined) == [sample["__key__"] for sample in samples]
    for sample in samples:
        assert same(joined[sample["__key__"]]["fbank.npy"], sample["fbank.npy"])
        assert joined[sample["__key__"]]["txt"] == sample["txt"]


def test_a_batch_is_what_wids_reads(shards):
    samples = pytest.importorskip("wids.wids").IndexedTarSamples(path=shards[0])
    batch, lengths = mmfeat.open(shards[0]).batch(["utt0", "utt1", "utt2"])
    for i, length in enumerate(lengths):
        assert same(batch[i, :length], np.load(samples[i][".fbank.npy"]))


def test_shards_convert_verify_and_stream(shards):
    mmfeat.convert(mmfeat.open(shards), "a.ark")
    assert holds(b.read_plain_ark(Path("a.ark").read_bytes()), ARRAYS)
    assert mmfeat.verify(shards) == []
    piped = io.BytesIO(Path(shards[0]).read_bytes())
    assert [key for key, _ in mmfeat.stream(piped)] == ["utt0", "utt1", "utt2"]


def test_the_command_takes_a_column(shards):
    done = b.python("from mmfeat.cli import main; main(sys.argv[1:])", "ls", shards[2], "--column", "npy")
    assert done.stdout.split()[0] == "utt6.fbank"


def test_no_scp_points_into_a_shard(shards):
    with pytest.raises(mmfeat.UsageError, match="plain Kaldi archives"):
        mmfeat.index(shards[0], scp="a.scp")


@pytest.mark.parametrize("name", ["a.tar", "a.tar.gz", "a.tgz"])
@pytest.mark.parametrize("format", ["gnu", "posix", "ustar"])
def test_gnu_tar_with_long_names(format, name):
    folder = "d" * 90 + "/" + "é" * 20
    os.makedirs(f"in/{folder}")
    arrays = {f"{folder}/{key}": value for key, value in ARRAYS.items()}
    for key, value in arrays.items():
        np.save(f"in/{key}.npy", value)
    subprocess.run(["tar", "-caf", name, f"--format={format}", "--sort=name", "-C", "in", "."], check=True)
    assert holds(mmfeat.open(name), arrays)


def test_names_of_many_sizes_share_their_codecs():
    members = {"k" * size + ".npy": npy(reals(9, 9)) for size in range(1, 300)}
    for name, data in ("a.tar", tar(members)), ("a.zip", b.zipped(members)):
        assert len(opened(data, name).index.table.codecs) == 1
    assert len(opened(b.zipped(members, zipfile.ZIP_DEFLATED), "b.zip").index.table.codecs) < 8


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("ln a.npy b.npy", "hard link"),
        ("ln -s a.npy b.npy", "symbolic link"),
        ("truncate -s 1M b.npy", "sparse"),
    ],
)
@pytest.mark.parametrize("format", ["gnu", "posix"])
def test_links_and_sparse_members_are_refused(command, cause, format):
    np.save("a.npy", reals(3))
    subprocess.run(f"{command} && tar -cSf a.tar --format={format} a.npy b.npy", shell=True, check=True)
    with pytest.raises(mmfeat.FormatError, match=rf"a\.tar: 'b\.npy' at byte \d+ is a {cause}"):
        mmfeat.open("a.tar")


def test_joined_tar_files_are_read_to_the_end():
    store = opened(tar({"a.npy": npy(reals(2))}) + tar({"b.npy": npy(reals(3))}))
    assert holds(store, {"a": reals(2), "b": reals(3)})


@pytest.mark.parametrize(
    ("names", "keys"),
    [
        (["sp0.9-u1.npy", "sp0.9-u2.npy", "u1.npy"], ["sp0.9-u1", "sp0.9-u2", "u1"]),
        (["AMI.one.npy", "AMI.two.npy"], ["AMI.one", "AMI.two"]),
        (["v1.0/a.mel.npy", "v1.0/._a.mel.npy", "v1.0/b.mel.npy"], ["v1.0/a", "v1.0/b"]),
        (["../../a.npy", "/etc/b.npy"], ["../../a", "/etc/b"]),
        (["RIFF", "ID3"], ["RIFF", "ID3"]),
    ],
)
def test_keys(names, keys):
    assert list(opened(tar(dict.fromkeys(names, npy(reals(2)))))) == keys


def test_a_name_never_becomes_a_path():
    store = opened(tar({"../escaped.npy": npy(reals(2))}))
    with pytest.raises(mmfeat.UsageError):
        mmfeat.convert(store, "out/", format="npy")
    assert not os.path.exists("escaped.npy")


def test_a_zip_of_npy_files_keeps_whole_keys_as_numpy_does():
    arrays = {"a.weight": reals(2), "b.weight": reals(3), "./c.bias": reals(1)}
    assert holds(opened(b.npz(arrays), "a.zip"), arrays)


SEVERAL = {f"{key}.{column}": npy(reals(2, seed=len(column))) for key in "ab" for column in ("npy", "f0.npy")}


def test_several_columns_are_listed():
    with pytest.raises(mmfeat.UsageError, match=r"several columns of arrays, 'npy', 'f0\.npy'"):
        opened(tar(SEVERAL))


def test_a_join_keeps_apart_columns_that_end_alike():
    Path("a.tar").write_bytes(tar(SEVERAL))
    joined = mmfeat.open_joined("a.tar")
    assert list(joined) == ["a", "b"]
    assert same(joined["b"]["f0.npy"], reals(2, seed=6))


def test_an_unknown_column_lists_the_others():
    with pytest.raises(mmfeat.UsageError, match=r"no member has the column 'wav'; column= can be 'npy', 'f0"):
        opened(tar(SEVERAL), column="wav")


@pytest.mark.parametrize("method", [None, zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
def test_members_of_every_format(method):
    soundfile = pytest.importorskip("soundfile")
    samples, matrix = reals(3000, dtype="i2"), reals(4, 3)
    soundfile.write(flac := io.BytesIO(), samples, 8000, format="flac")
    members = {
        "u.flac": flac.getvalue(),
        "u.mfc": b.htk(matrix)[0],
        "u.mat": b.kaldi_record(matrix),
        "u.ft": b.filetensor(matrix),
        "u.cmp": matrix.tobytes(),
        "u.txt": "\ufeffä".encode(),
        "u.spk": b"s1",
    }
    name = "a.tar" if method is None else "a.zip"
    Path(name).write_bytes(tar(members) if method is None else b.zipped(members, method))
    joined = mmfeat.open_joined(name, raw={"cmp": ("float32", 3)})
    assert same(joined.stores["flac"]["u", 100:200], samples[100:200])
    assert joined.stores["flac"].info("u").meta == {"rate": 8000}
    for column in "mfc", "mat", "ft", "cmp":
        assert same(joined["u"][column], matrix)
    assert (joined["u"]["txt"], joined["u"]["spk"]) == ("ä", "s1")


def test_a_wave_of_unknown_length_is_mended_for_an_archive():
    wave = bytearray(b.wave_record(samples := reals(9, dtype="i2")))
    wave[4:8] = wave[40:44] = b"\xff" * 4
    mmfeat.convert(opened(tar({"a.wav": bytes(wave), "b.wav": bytes(wave)})), "a.ark")
    assert holds(mmfeat.open("a.ark", index_dir="fresh"), {"a": samples, "b": samples})


GOOD = tar({"a.npy": npy(reals(2)), "b.npy": npy(reals(3))})
PICKLE = b"\x80\x04K\x01."


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        (GOOD[:2048], {}, "ends at byte 2048, without the zeros"),
        (GOOD[:1600], {}, r"'b\.npy' at byte 1024 needs 140 bytes, 64 remain"),
        (GOOD[:1024] + b"c" + GOOD[1025:], {}, "at byte 1024 has a tar header that fails its checksum"),
        (GOOD[:1024] + bytes(512) + GOOD[1536:], {}, "at byte 1024 has a tar header that fails"),
        (tar({"a.data": PICKLE}), {}, r"member 'a\.data' at byte 0.*pickle"),
        (tar({"a.data": PICKLE}), {"column": "data"}, "pickle"),
        (tar({"a.npy": npy(np.array([{}]))}), {}, "pickle"),
        (tar({"a.npy": npy(reals(4))[:-4]}), {}, "has 140 bytes, and its npy header gives 144"),
        (tar({"a.wav": b.wave_record(reals(9, dtype="i2"))[:-2]}), {}, r"member 'a\.wav'.*truncated"),
        (tar({"a.npz": b.npz({"x": reals(1)})}), {"column": "npz"}, "no format that a member can have"),
        (tar({"a.ark": b.BY_NAME["fm.ark"].data}), {}, "an archive of its own"),
        (tar({"k" * 5000 + ".npy": b""}), {}, "limit of 4096"),
        (tar({"k" * 2**20: b""}, tarfile.GNU_FORMAT), {}, "limit is 1048576"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_refusals(data, options, message):
    with pytest.raises(mmfeat.FormatError, match=rf"a\.tar.*{message}"):
        opened(data, **options)


@pytest.mark.parametrize("pack", [tar, b.zipped, lambda members: b.zipped(members, zipfile.ZIP_DEFLATED)])
def test_a_read_checks_the_members_name(pack, monkeypatch):
    """Even when nothing else gives the rewritten file away."""
    store = opened(pack({"a.npy": npy(reals(2))}), "a.bin")
    monkeypatch.setattr(type(store.record("a").stored.source), "check", lambda self: None)
    status = os.stat("a.bin")
    with open("a.bin", "r+b") as file:
        file.write(pack({"b.npy": npy(reals(2))}))
    os.utime("a.bin", ns=(status.st_atime_ns, status.st_mtime_ns))
    with pytest.raises(mmfeat.StaleIndexError):
        store.read("a")


def test_a_large_gzipped_shard_is_read_from_checkpoints():
    arrays = {f"u{i}": reals(2000, 80, seed=i) for i in range(5)}
    opened(gzip.compress(tar({f"{key}.npy": npy(x) for key, x in arrays.items()}), 1), "a.tar.gz")
    assert same(mmfeat.open("a.tar.gz")["u4", 100:110], arrays["u4"][100:110])


def test_a_list_may_name_npz_files():
    np.savez("in.npz", x=reals(3))
    np.savez("out.npz", y=reals(4))
    Path("a.lst").write_text("u in.npz out.npz\n")
    assert same(mmfeat.open_joined("a.lst")["u"]["labels"], reals(4))


def test_a_folder_leaves_out_a_tar_file_of_other_things():
    os.mkdir("feats")
    np.save("feats/a.npy", reals(3))
    Path("feats/logs.tar").write_bytes(tar({"run.log": b"done"}))
    with pytest.warns(mmfeat.MmfeatWarning, match=r"logs\.tar"):
        assert list(mmfeat.open("feats")) == ["a"]


def test_shards_go_through_transforms(shards):
    found = mmfeat.open(shards).map(Splice(1, 0))
    assert same(found["utt3", 2:4], np.hstack([ARRAYS["utt3"][1:3], ARRAYS["utt3"][2:4]]))


def test_a_join_of_shards_refuses_segments(shards):
    with pytest.raises(mmfeat.UsageError, match="open the audio's column"):
        mmfeat.open_joined("*.tar", segments="segments")


def test_sampling_rates_name_columns():
    with pytest.raises(mmfeat.UsageError, match=r"several columns of arrays, '8k\.npy', '16k\.npy'"):
        opened(tar({f"{key}.{rate}.npy": npy(reals(2, 2)) for key in "ab" for rate in ("8k", "16k")}))


def test_the_error_says_that_a_column_takes_longer_ones_too():
    with pytest.raises(mmfeat.UsageError, match=r"column='clean\.npy'.*'npy' also takes"):
        opened(tar({f"{key}.{column}": npy(reals(2, 2)) for key in "ab" for column in ("npy", "clean.npy")}))


def test_a_transcript_may_start_with_a_bracket():
    data = tar({"a.npy": npy(reals(2, 2)), "a.wrd": b"[ laughter ] yes\n"})
    assert list(opened(data)) == ["a"]
    assert opened(data, column="wrd")["a"] == "[ laughter ] yes\n"
    assert opened(tar({"a.vec": b" [ -1 .5 ]\n"}), "b.tar")["a"].tolist() == [-1, 0.5]
