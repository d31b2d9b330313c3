"""Files other than archives of arrays, against the usual reader of each."""

from __future__ import annotations

import gzip
import math
from collections.abc import Callable
from functools import partial
from pathlib import Path

import kaldi_python_io
import numpy as np

import mmfeat
from mmfeat.storage.gzip import forget_blocks

from .. import data, pages, races
from ..rows import US, Group, Result
from ..timing import first_pass, in_turn, require_agreement, seconds_of, whole_job

GROUP = Group("Other formats", "First passes from the page cache. Times are for one record.")
add = GROUP.add


def examples() -> Result:
    ark = data.indexed(data.nnet3_examples(), ".ark")

    def ours() -> list[object]:
        decoded = [[(io.indexes, io.features) for io in example.values()] for _, example in races.items(ark)]
        (indexes, features), (_, targets) = decoded[-1]
        return [len(decoded), indexes, features, targets.indices]

    def theirs() -> list[object]:
        decoded = [example for _, example in kaldi_python_io.Nnet3EgsReader(ark)]
        features, targets = decoded[-1]
        return [len(decoded), features["index"], features["matrix"], [row[0][0] for row in targets["matrix"]]]

    return whole_job(ours, {"kaldi-python-io": theirs}, per=len(mmfeat.open(ark)))


def gzipped_image() -> Result:
    path, size, header_size = data.images() + ".ft.gz", math.prod(data.IMAGE_SHAPE), 24
    mmfeat.index(path).close()
    pages.cache(path, *data.sidecars(path))
    numbers = np.random.default_rng(0).choice(data.IMAGES, 100, replace=False).tolist()
    # The peer's time is in proportion to the position, so the middle of the file gives its mean.
    middle = data.IMAGES // 2

    def ours() -> float:
        def read_all() -> None:
            for number in numbers:
                # No read may find its block already inflated.
                forget_blocks()
                store["images", number]

        with mmfeat.open(path) as store:
            return seconds_of(read_all) / len(numbers)

    def theirs() -> np.ndarray:
        with gzip.open(path) as file:
            file.seek(header_size + middle * size)
            return np.frombuffer(file.read(size), np.uint8).reshape(data.IMAGE_SHAPE)

    require_agreement(np.array_equal(mmfeat.open(path)["images", middle], theirs()), "gzip")
    return in_turn({US: ours, "`gzip` seek and read": partial(seconds_of, theirs)})


def fec_packet() -> Result:
    path = data.packets() + ".fec"
    pages.cache(path)

    def ours(number: int) -> np.ndarray:
        return np.array(mmfeat.open(path)["packets", number])

    def theirs(number: int) -> np.ndarray:
        with open(path, "rb") as file:
            _, _, count, size, _, subframes, features = np.frombuffer(file.read(14), "<i2").tolist()
            stored = [np.frombuffer(file.read(size), "<f4", offset=2) for _ in range(count)]
        return [packet.reshape(subframes, features)[::-1] for packet in stored][number]

    number = data.PACKETS // 3
    require_agreement(np.array_equal(ours(number), theirs(number)), "Opus's way")
    numbers = range(7, data.PACKETS, 301)
    return in_turn(
        {
            US: lambda: seconds_of(lambda: list(map(ours, numbers))) / len(numbers),
            "reading every packet, as Opus does": partial(seconds_of, partial(theirs, number)),
        }
    )


def numpy_arrays(suffix: str) -> Result:
    path = data.numpy_arrays() + suffix
    pages.cache(*([path] if suffix else Path(path).glob("*.npy")))
    mmfeat.index(path).close()

    def theirs() -> Callable[[str], object]:
        return np.load(path).__getitem__ if suffix else lambda key: np.load(f"{path}/{key}.npy")

    return first_pass(races.anew(path, mmfeat.Store.read), {"`np.load`": theirs}, races.shuffled_keys(path))


add("nnet3 examples in order, all members decoded", examples, 5, 20)
add("One image from a 400 MB `.ft.gz`", gzipped_image, 100, 300)
add("Open a 30,000-packet FEC file and read one packet", fec_packet, 100, 1000)
add("npz member, `read`", partial(numpy_arrays, ".npz"))
add("Deflated npz member, `read`", partial(numpy_arrays, "-deflated.npz"))
add("npy file in a folder, `read`", partial(numpy_arrays, ""))
