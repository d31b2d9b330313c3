"""Seeded data, written once by Kaldi's own code wherever Kaldi has the format."""

from __future__ import annotations

import functools
import gzip
import os
import struct
import subprocess
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import kaldi_native_io as kaldi
import numpy as np

import mmfeat

FOLDER = Path(os.environ.get("MMFEAT_BENCH_DATA", Path(__file__).parent / "data")).absolute()
UTTERANCES = 3000
EMBEDDINGS = 500_000


def path(name: str) -> str:
    return str(FOLDER / name)


def run(*command: Any, **options: Any) -> bytes:
    done = subprocess.run(list(map(str, command)), capture_output=True, **options)
    if done.returncode:
        raise RuntimeError(f"{command[0]} failed: {done.stderr.decode(errors='replace')[-2000:]}")
    return done.stdout


def made(make: Callable[..., None]) -> Callable[..., str]:
    """Run `make(stem, *args)` unless an earlier run finished it, and give the stem of its files."""

    @functools.wraps(make)
    def stem_of(*args: Any) -> str:
        stem = path("-".join(map(str, (make.__name__, *args))))
        if not os.path.exists(stem + ".done"):
            FOLDER.mkdir(parents=True, exist_ok=True)
            make(stem, *args)
            Path(stem + ".done").touch()
            os.sync()
        return stem

    return stem_of


def key(number: int) -> str:
    return f"spk{number // 100:06}-utt{number:08}"


def shuffled(keys: Iterable[Any]) -> list[Any]:
    """In a seeded order. The strings are made anew in that order, as a sampler's would be."""
    keys = list(keys)
    return [keys[i].encode().decode() for i in np.random.default_rng(0).permutation(len(keys))]


def filter_banks(random: np.random.Generator, rows: int, cols: int) -> np.ndarray:
    loudness = random.standard_normal((rows, 1), np.float32)
    return (
        2 * random.standard_normal((rows, cols), np.float32) + loudness + np.linspace(12, 5, cols, dtype="f4")
    )


@made
def matrices(stem: str, codec: str, count: int = UTTERANCES, cols: int = 80, rows: int | None = None) -> None:
    random = np.random.default_rng(1)
    methods = {"CM": kaldi.CompressionMethod.kSpeechFeature, "CM2": kaldi.CompressionMethod.kTwoByteAuto}
    writer = kaldi.CompressedMatrixWriter if codec in methods else kaldi.FloatMatrixWriter
    with writer(f"ark,{'t,' * (codec == 'text')}scp:{stem}.ark,{stem}.scp") as out:
        for number in range(count):
            values = filter_banks(random, rows or random.integers(200, 1601), cols)
            out.write(key(number), values, *([methods[codec]] if codec in methods else []))


@made
def embeddings(stem: str, count: int = EMBEDDINGS, size: int = 192) -> None:
    random = np.random.default_rng(2)
    with kaldi.FloatVectorWriter(f"ark,scp:{stem}.ark,{stem}.scp") as out:
        for number in range(count):
            out.write(key(number), random.standard_normal(size, np.float32))


@made
def alignments(stem: str, form: str = "b") -> None:
    random = np.random.default_rng(3)
    with kaldi.Int32VectorWriter(f"ark,{form},scp:{stem}.ark,{stem}.scp") as out:
        for number in range(UTTERANCES):
            out.write(key(number), random.integers(1, 9000, random.integers(200, 1601)).tolist())


@made
def waves(stem: str) -> None:
    random = np.random.default_rng(4)
    with kaldi.WaveWriter(f"ark,scp:{stem}.ark,{stem}.scp") as out:
        for number in range(500):
            samples = random.integers(-9000, 9000, (1, random.integers(32_000, 256_000))).astype("f4")
            out.write(key(number), kaldi.WaveData(sample_freq=16000, data=kaldi.FloatMatrix(samples)))


@made
def posteriors(stem: str) -> None:
    run("ali-to-post", f"ark:{alignments()}.ark", f"ark,scp:{stem}.ark,{stem}.scp")


@made
def examples(stem: str) -> None:
    """150 frames of compressed features with context, and a sparse target for each."""
    features = matrices("FM", 100, 40, 900)
    random = np.random.default_rng(5)
    lines = (
        f"{key(i)} {' '.join(f'[ {pdf} 1 ]' for pdf in random.integers(0, 6000, 900))}\n" for i in range(100)
    )
    options = "--num-pdfs=6000", "--num-frames=150", "--left-context=20", "--right-context=10"
    run(
        "nnet3-get-egs",
        *options,
        f"ark:{features}.ark",
        "ark:-",
        f"ark:{stem}.ark",
        input="".join(lines).encode(),
    )


@made
def many_archives(stem: str, archives: int) -> None:
    os.makedirs(stem, exist_ok=True)
    random, lines = np.random.default_rng(6), []
    for part in range(archives):
        with kaldi.CompressedMatrixWriter(f"ark,scp:{stem}/{part}.ark,{stem}.scp") as out:
            for number in range(2 * part, 2 * part + 2):
                out.write(key(number), filter_banks(random, 300, 40), kaldi.CompressionMethod.kSpeechFeature)
        lines.append(Path(f"{stem}.scp").read_text())
    Path(f"{stem}.scp").write_text("".join(lines))


@made
def images(stem: str) -> None:
    """400 MB of images with NORB's shape, gzipped."""
    random = np.random.default_rng(7)
    with gzip.open(stem + ".ft.gz", "wb", compresslevel=1) as out:
        out.write(struct.pack("<6i", 0x1E3D4C55, 4, 21_700, 2, 96, 96))
        for _ in range(217):
            out.write(random.integers(100, 116, (100, 2, 96, 96), np.uint8).tobytes())


@made
def packets(stem: str) -> None:
    body = np.zeros(30_000, [("rate", "<i2"), ("values", "<f4", (104, 20))])
    body["values"] = np.random.default_rng(8).standard_normal(body["values"].shape, np.float32)
    Path(stem + ".fec").write_bytes(struct.pack("<7h", 1, 14, 30_000, 8322, 80, 104, 20) + body.tobytes())


@made
def numpy_files(stem: str) -> None:
    os.makedirs(stem, exist_ok=True)
    arrays = dict(mmfeat.open(matrices("FM", 300, 40) + ".ark").items())
    np.savez(stem + ".npz", **arrays)
    np.savez_compressed(stem + "-deflated.npz", **arrays)
    for name, array in arrays.items():
        np.save(f"{stem}/{name}.npy", array)


@made
def speakers(stem: str, count: int) -> None:
    Path(stem + ".txt").write_text("".join(f"{key(number)} {key(number)[:9]}\n" for number in range(count)))


def locations(stem: str) -> dict[str, str]:
    return dict(line.split() for line in Path(stem + ".scp").read_text().splitlines())


def forget_sidecar(source: str) -> None:
    Path(source + ".mmidx").unlink(missing_ok=True)
