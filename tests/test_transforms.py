"""Every transform against Kaldi's program, whole and in crops; and mapped stores as stores."""

import copy
import gc
import json
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from builders import read_plain_ark, reals, write_ark
from numpy.testing import assert_allclose, assert_array_equal

import mmfeat
from mmfeat.cli import main
from mmfeat.transforms import Affine, Deltas, Ids, Select, SlidingCMN, Splice, Subsample

RANDOM = np.random.default_rng(3)
FEATS = {f"u{rows}": RANDOM.normal(5, 3, (rows, 7)).astype("f4") for rows in (1, 2, 3, 9, 31, 99, 350, 1300)}
VAD = {key: np.append(RANDOM.random(len(value) - 1) < 0.6, 1).astype("f4") for key, value in FEATS.items()}
SPEAKERS = {key: "ab"[i % 2] for i, key in enumerate(FEATS)}
MATRICES = {speaker: RANDOM.normal(size=(4, 8)).astype("f4") for speaker in "ab"}


def write_table(path, table):
    Path(path).write_text("".join(f"{key} {value}\n" for key, value in table.items()))


def write_matrix(path, matrix):
    Path(path).write_text("[\n" + "\n".join(" ".join(map(repr, row)) for row in matrix.tolist()) + " ]\n")


@pytest.fixture
def feats():
    write_ark("feats.ark", FEATS)
    write_ark("vad.ark", VAD, "vad.scp")
    write_ark("trans.ark", MATRICES)
    write_table("utt2spk", SPEAKERS)
    write_matrix("affine.mat", MATRICES["a"])
    write_matrix("linear.mat", MATRICES["a"][:, :7])
    return mmfeat.open("feats.ark")


PROGRAMS = {
    "apply-cmvn-sliding IN": [SlidingCMN()],
    "apply-cmvn-sliding --norm-vars IN": [SlidingCMN(variance=True)],
    "apply-cmvn-sliding --cmn-window=300 --center IN": [SlidingCMN(300, center=True)],
    "apply-cmvn-sliding --cmn-window=7 --center --norm-vars IN": [SlidingCMN(7, center=True, variance=True)],
    "apply-cmvn-sliding --cmn-window=20 --min-cmn-window=1 --norm-vars IN": [
        SlidingCMN(20, 1, variance=True)
    ],
    "apply-cmvn-sliding --cmn-window=10 --min-cmn-window=50 IN": [SlidingCMN(10, 50)],
    "add-deltas IN": [Deltas()],
    "add-deltas --delta-order=3 --delta-window=1 IN": [Deltas(3, 1)],
    "add-deltas --delta-order=0 IN": [Deltas(0)],
    "splice-feats IN": [Splice()],
    "splice-feats --left-context=0 --right-context=5 IN": [Splice(0, 5)],
    "subsample-feats --n=3 IN": [Subsample(3)],
    "subsample-feats --n=4 --offset=2 IN": [Subsample(4, 2)],
    "transform-feats affine.mat IN": [Affine("affine.mat")],
    "transform-feats linear.mat IN": [Affine(MATRICES["a"][:, :7])],
    "transform-feats --utt2spk=ark:utt2spk ark:trans.ark IN": [Affine("trans.ark", by="utt2spk")],
    "select-voiced-frames IN scp:vad.scp": [Select("vad.scp")],
    "apply-cmvn-sliding --center IN|select-voiced-frames IN ark:vad.ark|add-deltas IN|subsample-feats --n=2 IN": [
        SlidingCMN(center=True),
        Select(VAD),
        Deltas(),
        Subsample(2),
    ],
}


@pytest.mark.parametrize("compressed", [False, True])
@pytest.mark.parametrize("pipe", PROGRAMS)
def test_a_transform_gives_what_kaldi_gives(kaldi, feats, pipe, compressed):
    kaldi("copy-feats", f"--compress={str(compressed).lower()}", "ark:feats.ark", "ark:in.ark")
    data = Path("in.ark").read_bytes()
    for program in pipe.split("|"):
        data = kaldi(*program.replace("IN", "ark:-").split(), "ark:-", stdin=data)
    expected, store = read_plain_ark(data), mmfeat.open("in.ark").map(*PROGRAMS[pipe])
    assert store.lengths.tolist() == [len(expected.get(key, ())) for key in store]
    random = np.random.default_rng(0)
    for key, theirs in expected.items():
        whole = store[key]
        assert (whole.shape, whole.dtype) == (theirs.shape, theirs.dtype)
        assert_allclose(whole, theirs, rtol=1e-5, atol=1e-5)
        for start, stop in np.sort(random.integers(0, len(whole) + 1, (20, 2))):
            assert_array_equal(store[key, start:stop], whole[start:stop])
    batch, lengths = pickle.loads(pickle.dumps(store)).batch(list(expected), starts=1, frames=40, dtype="f8")
    for key, rows, length in zip(expected, batch, lengths, strict=True):
        assert_array_equal(rows[:length], store[key][1:41])


def test_a_crop_depends_on_its_context_alone():
    values = np.full((5000, 4), np.nan, "f4")
    values[1980:2120] = 1
    write_ark("a.ark", {"a": values})
    assert not mmfeat.open("a.ark").map(SlidingCMN(30, center=True), Deltas())["a", 2000:2100].any()


@pytest.mark.parametrize(
    "transform", [SlidingCMN(), Deltas(), Splice(), Subsample(2), Select({"a": []}), Affine(np.eye(3))]
)
def test_an_empty_record_stays_empty(transform):
    write_ark("a.ark", {"a": np.zeros((0, 0), "f4")})
    assert len(mmfeat.open("a.ark").map(transform)["a"]) == 0


def test_affine_takes_a_vector_for_one_row():
    write_ark("x.ark", {"a": np.ones(7, "f4")})
    store = mmfeat.open("x.ark").map(Affine(MATRICES["a"]))
    assert_allclose(store["a"], MATRICES["a"].sum(1), atol=1e-6)
    assert store.lengths.tolist() == [4]


def test_jobs_see_the_transformed_records(feats):
    store = feats.map(Select("vad.scp"), lambda key, array: array[:, :2] * 2)
    expected = {key: value[VAD[key] > 0, :2] * 2 for key, value in FEATS.items()}
    mmfeat.convert(store, "out.ark")
    assert_array_equal(read_plain_ark(Path("out.ark").read_bytes())["u350"], expected["u350"])
    assert_allclose(mmfeat.stats(store).mean, np.concatenate([*expected.values()]).mean(0, "f8"))
    assert store.info("u99").shape == expected["u99"].shape


def test_a_function_may_write_to_its_record(feats):
    assert not feats.map(lambda key, array: np.multiply(array, 0, out=array))["u9", 2:4].any()


def test_a_function_is_never_called_on_two_threads_at_once(feats):
    inside = threading.Lock()

    def alone(key, array):
        assert inside.acquire(blocking=False)
        array = np.sort(np.tile(array, 20))
        inside.release()
        return array

    with ThreadPoolExecutor(4) as pool:
        assert len(list(pool.map(feats.map(alone).read, ["u1300"] * 40))) == 40


def test_a_function_may_turn_text_into_an_array(feats):
    write_table("text", {"a": "no", "b": "yes"})
    assert mmfeat.open("text").map(lambda key, line: list(line.encode())).lengths.tolist() == [2, 3]


@pytest.mark.parametrize(
    ("transform", "cause"),
    [
        (lambda key, array: array[1:], "must keep the rows"),
        (lambda key, array: None, "array of numbers"),
        (Select({"u9": np.ones(8)}), "mask of 9"),
        (Select({}), "no mask"),
        (Affine(np.eye(5)), "does not fit"),
        (Affine(MATRICES, by={}), "no speaker"),
        (Affine(MATRICES, by={"u9": "c"}), "no matrices for 'c'"),
    ],
)
def test_an_error_names_the_key(feats, transform, cause):
    with pytest.raises(mmfeat.Error, match=cause) as caught:
        feats.map(transform)["u9"]
    assert "'u9'" in str(caught.value)


def test_a_mask_chooses_records(feats):
    store = feats.map(Subsample(10))
    assert list(store.subset(store.lengths > 20)) == ["u350", "u1300"]
    with pytest.raises(mmfeat.UsageError, match="8 records"):
        store.subset([True, False])


def test_ids_by_a_list_are_scalars(feats):
    write_table("spk2utt", {"b": "2", "a": "1"})
    assert mmfeat.open("utt2spk").map(Ids("spk2utt")).batch(["u1", "u2"])[0].tolist() == [1, 0]


@pytest.mark.parametrize("symbols", ["words.txt", {"007": 5, "é": 9}])
def test_ids_of_a_transcript_are_a_vector_of_any_length(symbols):
    Path("text").write_text("a é 007\nb 007\nc\n", "utf-8")
    Path("words.txt").write_text("<eps> 0\né 9\n007 5\n", "utf-8")
    store = mmfeat.open("text").map(Ids(symbols))
    assert [ids.tolist() for ids in store.values()] == [[9, 5], [5], []]


def test_ids_from_a_file_of_bare_tokens():
    write_table("labels", {"a": "cat", "b": "dog"})
    Path("classes.txt").write_text("dog\ncat\n")
    assert mmfeat.open("labels").map(Ids("classes.txt"))["a"] == 1


def test_a_symbol_table_with_a_bad_line_is_not_taken_for_a_list(feats):
    Path("words.txt").write_text("a 4\nb\n")
    with pytest.raises(mmfeat.FormatError, match="'b'"):
        mmfeat.open("utt2spk").map(Ids("words.txt"))


def saved_statistics(name):
    rows = np.concatenate([*FEATS.values()], dtype="f8")
    sums, squares, mean, std = rows.sum(0), (rows**2).sum(0), rows.mean(0), rows.std(0)
    if name == "global_cmvn":
        fields = {"mean_stat": sums.tolist(), "var_stat": squares.tolist(), "frame_num": len(rows)}
        Path(name).write_text(json.dumps(fields))
    elif name == "feats_stats.npz":
        np.savez(name, count=len(rows), sum=sums, sum_square=squares)
    elif name == "stats.npy":
        np.save(name, np.stack([mean, std]).astype("f4"))
    elif name == "kaldi.npy":
        np.save(name, np.array([[*sums, len(rows)], [*squares, 0]]))
    else:
        shift, scale = (" ".join(map(str, vector)) for vector in (-mean, 1 / std))
        Path(name).write_text(
            f"<Nnet>\n<Splice> 7 7\n[ 0 ]\n<AddShift> 7 7\n<LearnRateCoef> 0 [ {shift} ]\n"
            f"<Rescale> 7 7\n<LearnRateCoef> 0 [ {scale} ]\n</Nnet>\n"
        )
    return (FEATS["u99"] - mean) / std


@pytest.mark.parametrize("name", ["global_cmvn", "feats_stats.npz", "stats.npy", "am.mvn", "kaldi.npy"])
def test_statistics_of_other_toolkits(feats, name):
    expected = saved_statistics(name)
    assert_allclose(feats.normalized(name, variance=True)["u99"], expected, atol=1e-5)
    main(["convert", "feats.ark", "out.ark", "--normalize", name, *["--variance"] * (name == "kaldi.npy")])
    assert_allclose(mmfeat.open("out.ark")["u99"], expected, atol=1e-5)
    assert_allclose(mmfeat.load_stats(name).denormalize(expected, variance=True), FEATS["u99"], atol=1e-5)


def test_kaldis_own_nnet_of_statistics(kaldi, feats):
    kaldi("compute-cmvn-stats", "ark:feats.ark", "cmvn")
    kaldi("cmvn-to-nnet", "--binary=false", "cmvn", "am.mvn")
    ours, theirs = (feats.normalized(name, variance=True)["u99"] for name in ("am.mvn", "cmvn"))
    assert_allclose(ours, theirs, atol=1e-4)


@pytest.mark.parametrize(
    "text",
    [
        '{"mean_stat": [1',
        "",
        '{"mean": 1}',
        '{"mean_stat": [null], "var_stat": [1], "frame_num": 3}',
        '{"mean_stat": [1, 2], "var_stat": [1], "frame_num": 3}',
        '{"mean_stat": [1], "var_stat": [1], "frame_num": "x"}',
        "<Nnet> <AddShift> 1 1 [ 1 ]",
        "<Nnet> <AddShift> 1 1 [ x ] <Rescale> 1 1 [ 1 ]",
    ],
)
def test_damaged_statistics_name_their_file(text):
    Path("bad").write_text(text)
    with pytest.raises(mmfeat.FormatError, match=r"^bad: "):
        mmfeat.load_stats("bad")


def test_a_mapping_of_arrays_serves_as_a_store(feats):
    assert_array_equal(mmfeat.stats(FEATS).mean, mmfeat.stats(feats).mean)
    assert_array_equal(mmfeat.join(feats=FEATS, speaker=SPEAKERS)["u9"]["feats"], FEATS["u9"])


@pytest.mark.parametrize("mapping", [{"a": [[1], [2, 3]]}, {"a\0b": [1.0]}, {"\udcff": [1.0]}, {"": [1.0]}])
def test_a_mapping_that_cannot_be_a_store_is_refused(mapping):
    with pytest.raises(mmfeat.UsageError):
        mmfeat.stats(mapping)


def test_a_function_that_gives_ragged_rows_is_refused(feats):
    with pytest.raises(mmfeat.UsageError, match="no array for 'u2'"):
        feats.map(lambda key, array: [[1], [2, 3]])["u2"]


def test_a_set_of_tokens_is_numbered_alike_in_every_process(feats):
    assert mmfeat.open("utt2spk").map(Ids(set("abcdefgh"))).batch(["u1", "u2"])[0].tolist() == [0, 1]


def test_a_set_of_keys_keeps_the_stores_order(feats):
    backwards = list(FEATS)[::-1]
    assert list(feats.subset(backwards).subset(set(backwards[1:]))) == backwards[1:]


def test_speakers_may_be_numbers(feats):
    by_speaker = {0: mmfeat.stats(feats.subset(["u9"])), 1: mmfeat.stats(feats.subset(["u31"]))}
    normalized = feats.subset(["u9", "u31"]).normalized(by_speaker, by={"u9": 0, "u31": 1}, variance=False)
    assert_allclose(normalized["u31"], FEATS["u31"] - FEATS["u31"].mean(0), atol=1e-5)


def test_a_copy_of_a_store_over_a_mapping_outlives_it():
    copied = copy.deepcopy(mmfeat.join(feats=FEATS))
    gc.collect()
    assert_array_equal(copied["u9"]["feats"], FEATS["u9"])


@pytest.mark.parametrize(
    "use",
    [
        lambda store: list(store.values()),
        lambda store: list(store.subset(["u0", "u1", "u2", "u900"]).items()),
        lambda store: store.batch(["u0", "u1", "u2", "u900"]),
        lambda store: mmfeat.convert(store, "out.ark"),
        mmfeat.stats,
    ],
)
def test_a_stop_iteration_from_a_function_does_not_end_a_pass_in_silence(use):
    write_ark("many.ark", {f"u{i}": reals(2, 30) for i in range(1000)})
    with pytest.raises(mmfeat.UsageError, match="StopIteration for 'u1'"):
        use(mmfeat.open("many.ark").map(lambda key, array: next(iter([array] * (key != "u1")))))


@pytest.mark.parametrize("bad", [np.nan, -np.inf])
@pytest.mark.parametrize("options", [{}, {"center": True, "variance": True}])
def test_a_bad_value_spoils_only_the_windows_that_hold_it(bad, options):
    spoilt = FEATS["u99"].copy()
    spoilt[13, 0] = bad
    write_ark("a.ark", {"good": FEATS["u99"], "spoilt": spoilt})
    store = mmfeat.open("a.ark").map(SlidingCMN(10, 5, **options))
    whole = store["spoilt"]
    assert_allclose(whole[24:], store["good"][24:], atol=1e-5)
    assert_allclose(whole[:, 1:], store["good"][:, 1:], atol=1e-5)
    assert not np.isfinite(whole[13:18, 0]).any()
    for start in range(0, 40, 3):
        assert_allclose(store["spoilt", start : start + 9], whole[start : start + 9], atol=1e-5)


def test_an_empty_list_from_a_function_is_of_labels(kaldi):
    Path("text").write_text("a\nb hi\n")
    letters = mmfeat.open("text").map(lambda key, line: [ord(letter) for letter in line])
    assert letters.batch(["a", "b"])[0].dtype == letters["a"].dtype == np.int64
    mmfeat.convert(letters, "letters.ark")
    kaldi("copy-int-vector", "ark:letters.ark", "ark,t:letters.txt")
    assert Path("letters.txt").read_text().split() == ["a", "b", "104", "105"]


@pytest.mark.parametrize(
    ("name", "symbols", "ids"),
    [
        ("labels.txt", {"x": -1, "y": 0}, [-1, 0]),
        ("train_spk2utt", {"x": 1001, "y": 1002}, [0, 1]),
        ("spk2id", {"x": 5, "y": 3}, [5, 3]),
    ],
)
def test_which_files_are_symbol_tables(name, symbols, ids):
    write_table(name, symbols)
    write_table("utt2spk", {"a": "x", "b": "y"})
    assert list(mmfeat.open("utt2spk").map(Ids(name)).values()) == ids


def test_ids_have_one_shape_in_every_shard():
    write_table("phones", {"a": "x", "b": "y", "c": "x y", "d": "y"})
    assert mmfeat.open("phones").shard(0, 2).map(Ids(["x", "y"]))["a"].shape == (1,)


def test_a_speaker_whose_records_are_empty_needs_no_statistics(feats):
    voiced = feats.subset(["u3", "u9"]).map(Select({"u3": np.zeros(3), "u9": np.ones(9)}))
    normalized = voiced.normalized(mmfeat.stats(voiced, by={"u3": "a", "u9": "b"}), variance=True)
    normalized.check()
    assert normalized["u3"].shape == (0, 7)


def test_statistics_that_lack_the_column():
    np.savez("stats.npz", mean_inputs=np.zeros(3), stddev_inputs=np.ones(3))
    with pytest.raises(mmfeat.FormatError, match=r"stats\.npz: the statistics have no mean_labels"):
        mmfeat.load_stats("stats.npz", column="labels")
