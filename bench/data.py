"""Seeded data, written once, by Kaldi's own code wherever Kaldi has the format."""

from __future__ import annotations

import functools
import glob
import gzip
import inspect
import os
import struct
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Concatenate, ParamSpec

import kaldi_native_io as kaldi
import numpy as np

import mmfeat

from . import pages
from .folders import DATA
from .processes import run

Arguments = ParamSpec("Arguments")
UTTERANCES = 3000
EMBEDDINGS = 500_000
IMAGES, IMAGE_SHAPE = 21_700, (2, 96, 96)
PACKETS = 30_000
_SMOOTHED_FRAMES = 11
_METHODS = {"CM": kaldi.CompressionMethod.kSpeechFeature, "CM2": kaldi.CompressionMethod.kTwoByteAuto}


def made(make: Callable[Concatenate[str, Arguments], None]) -> Callable[Arguments, str]:
    """Run `make(stem, ...)` unless an earlier run finished it, and give the stem of its files."""

    @functools.wraps(make)
    def stem_of(*args: Arguments.args, **kwargs: Arguments.kwargs) -> str:
        given = inspect.signature(make).bind("", *args, **kwargs)
        given.apply_defaults()
        stem = str(DATA / "-".join([make.__name__, *(str(value) for value in given.args if value)]))
        if not os.path.exists(stem + ".done"):
            make(stem, *args, **kwargs)
            os.sync()
            Path(stem + ".done").touch()
        return stem

    return stem_of


def key(number: int) -> str:
    return f"spk{number // 100:06}-utt{number:08}"


def shuffled(keys: Iterable[str]) -> list[str]:
    """In a seeded order. The strings are made anew in that order, as a sampler's would be."""
    listed = list(keys)
    return [listed[i].encode().decode() for i in np.random.default_rng(0).permutation(len(listed)).tolist()]


def grouped(keys: list[str], size: int) -> list[tuple[str, ...]]:
    return [tuple(keys[at : at + size]) for at in range(0, len(keys) - size + 1, size)]


def locations(stem: str) -> dict[str, str]:
    return dict(line.split() for line in Path(stem + ".scp").read_text().splitlines())


def sidecars(source: str) -> list[str]:
    return glob.glob(glob.escape(source) + "*.mmidx")


def forget_sidecars(*sources: str) -> None:
    for source in sources:
        for sidecar in sidecars(source):
            os.unlink(sidecar)


def cached(stem: str) -> str:
    """Put a corpus in the page cache, and give its stem."""
    pages.cache(stem + ".scp", *glob.glob(glob.escape(stem) + "/*.ark") or [stem + ".ark"])
    return stem


def indexed(stem: str, suffix: str = ".scp") -> str:
    """Index a corpus and cache it, with its sidecars. Gives the path to open."""
    source = cached(stem) + suffix
    mmfeat.index(source).close()
    pages.cache(*sidecars(source))
    return source


def filter_banks(random: np.random.Generator, rows: int, cols: int) -> np.ndarray:
    """A moving sum of noise. Kaldi decodes it as fast as real speech, and white noise at half that speed."""
    sums = random.standard_normal((rows + _SMOOTHED_FRAMES, cols), np.float32).cumsum(axis=0)
    return sums[_SMOOTHED_FRAMES:] - sums[:-_SMOOTHED_FRAMES] + np.linspace(12, 5, cols, dtype=np.float32)


def speech(count: int, cols: int = 80, rows: int | None = None) -> Iterable[tuple[str, np.ndarray]]:
    """The same utterances for every format, of 200 to 1,600 rows unless `rows` is given."""
    random = np.random.default_rng(1)
    for number in range(count):
        yield key(number), filter_banks(random, rows or int(random.integers(200, 1601)), cols)


@made
def utterances(
    stem: str, codec: str, count: int = UTTERANCES, cols: int = 80, rows: int | None = None
) -> None:
    writer = kaldi.CompressedMatrixWriter if codec in _METHODS else kaldi.FloatMatrixWriter
    with writer(f"ark,{'t,' * (codec == 'text')}scp:{stem}.ark,{stem}.scp") as out:
        for name, values in speech(count, cols, rows):
            out.write(name, values, *([_METHODS[codec]] if codec in _METHODS else []))


@made
def archives(stem: str, count: int, each: int, cols: int = 80, rows: int | None = None) -> None:
    """A folder of `count` archives of `each` CM utterances, and one scp."""
    os.makedirs(stem, exist_ok=True)
    records, lines = iter(speech(count * each, cols, rows)), []
    for part in range(count):
        with kaldi.CompressedMatrixWriter(f"ark,scp:{stem}/{part:04}.ark,{stem}.scp") as out:
            for _ in range(each):
                out.write(*next(records), _METHODS["CM"])
        lines.append(Path(f"{stem}.scp").read_text())
    Path(f"{stem}.scp").write_text("".join(lines))


@made
def embeddings(stem: str, count: int = EMBEDDINGS, size: int = 192) -> None:
    random = np.random.default_rng(2)
    with kaldi.FloatVectorWriter(f"ark,scp:{stem}.ark,{stem}.scp") as out:
        for number in range(count):
            out.write(key(number), random.standard_normal(size, np.float32))


@made
def embeddings_in_archives(stem: str, count: int) -> None:
    """A folder of `count` archives, as so many jobs of an extractor leave them, and one scp."""
    os.makedirs(stem, exist_ok=True)
    random, lines = np.random.default_rng(2), []
    for part, numbers in enumerate(np.array_split(range(EMBEDDINGS), count)):
        with kaldi.FloatVectorWriter(f"ark,scp:{stem}/{part:04}.ark,{stem}.scp") as out:
            for number in numbers.tolist():
                out.write(key(number), random.standard_normal(192, np.float32))
        lines.append(Path(f"{stem}.scp").read_text())
    Path(f"{stem}.scp").write_text("".join(lines))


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
        for number in range(1000):
            samples = random.integers(-9000, 9000, (1, random.integers(32_000, 256_000))).astype("f4")
            out.write(key(number), kaldi.WaveData(sample_freq=16000, data=kaldi.FloatMatrix(samples)))


@made
def posteriors(stem: str) -> None:
    run("ali-to-post", f"ark:{alignments()}.ark", f"ark,scp:{stem}.ark,{stem}.scp")


@made
def nnet3_examples(stem: str) -> None:
    """150 frames of compressed features with context, and a sparse target for each."""
    features, random = utterances("FM", 100, 40, 900), np.random.default_rng(5)
    targets = "".join(
        f"{key(i)} {' '.join(f'[ {pdf} 1 ]' for pdf in random.integers(0, 6000, 900))}\n" for i in range(100)
    )
    options = "--num-pdfs=6000", "--num-frames=150", "--left-context=20", "--right-context=10"
    output = f"ark,scp:{stem}.ark,{stem}.scp"
    run("nnet3-get-egs", *options, f"ark:{features}.ark", "ark:-", output, input=targets.encode())


@made
def images(stem: str) -> None:
    """400 MB of images with NORB's shape, gzipped."""
    random = np.random.default_rng(7)
    with gzip.open(stem + ".ft.gz", "wb", compresslevel=1) as out:
        out.write(struct.pack("<6i", 0x1E3D4C55, 4, IMAGES, *IMAGE_SHAPE))
        for _ in range(IMAGES // 100):
            out.write(random.integers(100, 116, (100, *IMAGE_SHAPE), np.uint8).tobytes())


@made
def packets(stem: str) -> None:
    body = np.zeros(PACKETS, [("rate", "<i2"), ("values", "<f4", (104, 20))])
    body["values"] = np.random.default_rng(8).standard_normal(body["values"].shape, np.float32)
    Path(stem + ".fec").write_bytes(struct.pack("<7h", 1, 14, PACKETS, 8322, 80, 104, 20) + body.tobytes())


@made
def numpy_arrays(stem: str) -> None:
    """The same arrays as a folder of npy files, an npz and a deflated npz."""
    os.makedirs(stem, exist_ok=True)
    arrays = dict(speech(500, 40))
    np.savez(stem + ".npz", **arrays)
    np.savez_compressed(stem + "-deflated.npz", **arrays)
    for name, array in arrays.items():
        np.save(f"{stem}/{name}.npy", array)


@made
def speakers(stem: str, count: int) -> None:
    Path(stem + ".txt").write_text("".join(f"{key(number)} {key(number)[:9]}\n" for number in range(count)))
