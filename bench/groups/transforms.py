"""Transforms computed as records are read, against a pipe of Kaldi's programs."""

from __future__ import annotations

import itertools
import shlex
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from pathlib import Path

import kaldi_native_io
import numpy as np

import mmfeat

from .. import data, peers, races
from ..folders import SCRATCH
from ..peers import NATIVE
from ..processes import run
from ..rows import Group, Result
from ..timing import close, first_pass, whole_job

GROUP = Group(
    "Transforms", "A shuffled epoch of CM utterances, opening included. Times are for one utterance."
)
add = GROUP.add
_UTTERANCES, _BATCH_SIZE, _CROP_ROWS = 1024, 32, 150
_PIPE = "Kaldi's pipe"
_agree = partial(close, tolerance=1e-3)


def features() -> str:
    return data.utterances("CM", _UTTERANCES)


@data.made
def recipe(stem: str) -> None:
    """What Kaldi's recipes keep beside the features: voice activity, speakers, their statistics and an LDA."""
    random, lengths = np.random.default_rng(9), races.lengths_of(features() + ".scp")
    with kaldi_native_io.FloatVectorWriter(f"ark,scp:{stem}-vad.ark,{stem}-vad.scp") as out:
        for key, rows in lengths.items():
            energy = data.filter_banks(random, rows, 1)[:, 0]
            out.write(key, (energy > np.quantile(energy, 0.2)).astype(np.float32))
    Path(stem + ".utt2spk").write_text("".join(f"{key} {key[:9]}\n" for key in lengths))
    speakers = itertools.groupby(lengths, lambda key: key[:9])
    Path(stem + ".spk2utt").write_text("".join(f"{name} {' '.join(keys)}\n" for name, keys in speakers))
    statistics = f"ark,scp:{stem}-cmvn.ark,{stem}-cmvn.scp"
    run("compute-cmvn-stats", f"--spk2utt=ark:{stem}.spk2utt", f"scp:{features()}.scp", statistics)
    peers.KALDIIOS["kaldiio"].save_mat(stem + ".mat", random.standard_normal((40, 7 * 80), np.float32) / 24)


def through_pipe(keys: Sequence[str], *programs: Sequence[str]) -> Callable[[], peers.Records]:
    """The first program reads an scp in the order of `keys`, and each writes to the next."""
    locations, scp = data.locations(features()), SCRATCH / "shuffled.scp"
    scp.write_text("".join(f"{key} {locations[key]}\n" for key in keys))
    pipe = " | ".join(shlex.join(program) + " 2>/dev/null" for program in programs).replace("{scp}", str(scp))
    # The programs already fill the cores, and threads of BLAS would only wait for each other.
    one_thread = "export OMP_NUM_THREADS=1 OPENBLAS_NUM_THREADS=1 MKL_NUM_THREADS=1"
    return lambda: kaldi_native_io.SequentialFloatMatrixReader(f"ark:{one_thread}; {pipe} |")


def voiced_crops() -> Result:
    from mmfeat.transforms import Select, SlidingCMN

    scp, vad = data.indexed(features()), data.indexed(recipe() + "-vad")
    crops = races.random_crops({key: int(voiced.sum()) for key, voiced in mmfeat.stream(vad)}, _CROP_ROWS)
    keys, starts = [key for key, _ in crops], [start for _, start in crops]
    pipe = through_pipe(
        keys,
        ["apply-cmvn-sliding", "--center=true", "--cmn-window=300", "scp:{scp}", "ark:-"],
        ["select-voiced-frames", "ark:-", f"scp:{vad}", "ark:-"],
    )

    def ours() -> np.ndarray:
        store = mmfeat.open(scp).map(SlidingCMN(window=300, center=True), Select(vad))
        for at in range(0, len(keys), _BATCH_SIZE):
            part = slice(at, at + _BATCH_SIZE)
            batch, _ = store.batch(keys[part], starts=starts[part], frames=_CROP_ROWS)
        return batch

    def theirs() -> np.ndarray:
        batch = np.empty((_BATCH_SIZE, _CROP_ROWS, 80), np.float32)
        for number, ((_, value), start) in enumerate(zip(pipe(), starts, strict=True)):
            batch[number % _BATCH_SIZE] = value[start : start + _CROP_ROWS]
        return batch

    return whole_job(ours, {_PIPE: theirs}, per=len(keys), agree=_agree)


def whole_utterances(transformed: Callable[[mmfeat.Store], mmfeat.Store], *programs: Sequence[str]) -> Result:
    """Per-speaker CMVN, and then the transforms or the programs."""
    scp, stem = data.indexed(features()), recipe()
    keys, cmvn, speakers = races.shuffled_keys(scp), stem + "-cmvn.scp", stem + ".utt2spk"
    pipe = through_pipe(
        keys, ["apply-cmvn", f"--utt2spk=ark:{speakers}", f"scp:{cmvn}", "scp:{scp}", "ark:-"], *programs
    )

    def ours() -> Iterable[tuple[str, object]]:
        store = transformed(mmfeat.open(scp).normalized(cmvn, by=speakers, variance=False))
        return ((key, store[key]) for key in keys)

    return whole_job(
        lambda: peers.drain(ours()), {_PIPE: lambda: peers.drain(pipe())}, per=len(keys), agree=_agree
    )


def deltas() -> Result:
    from mmfeat.transforms import Deltas

    return whole_utterances(lambda store: store.map(Deltas()), ["add-deltas", "ark:-", "ark:-"])


def spliced() -> Result:
    from mmfeat.transforms import Affine, Splice

    matrix = recipe() + ".mat"
    return whole_utterances(
        lambda store: store.map(Splice(3, 3), Affine(matrix)),
        ["splice-feats", "--left-context=3", "--right-context=3", "ark:-", "ark:-"],
        ["transform-feats", matrix, "ark:-", "ark:-"],
    )


def subsampled() -> Result:
    from mmfeat.transforms import Subsample

    return whole_utterances(
        lambda store: store.map(Subsample(3)), ["subsample-feats", "--n=3", "ark:-", "ark:-"]
    )


def plain_function() -> Result:
    scp = data.indexed(features())
    theirs = races.each_peer({NATIVE: peers.openers()[NATIVE](scp)}, lambda table, key: np.abs(table[key]))
    return first_pass(
        lambda: partial(races.get, mmfeat.open(scp).map(lambda _key, array: np.abs(array))),
        theirs,
        races.shuffled_keys(scp),
    )


add(
    "Batches of 150-row crops after sliding CMN and VAD",
    voiced_crops,
    8,
    30,
    lead="Crops after sliding CMN and VAD",
)
add("Whole utterances after CMVN and deltas", deltas, 3, 10)
add("Whole utterances after CMVN, splicing and LDA", spliced)
add("Whole utterances after CMVN and subsampling by 3", subsampled)
add("`map` of a plain function, opening left out", plain_function)
