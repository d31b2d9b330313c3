"""Lhotse's manifests, tar shards and segments of recordings, against their usual readers."""

from __future__ import annotations

import os
import tarfile
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

import mmfeat

from .. import data, pages, peers, races
from ..races import CROP_ROWS, Crop
from ..rows import Group, Result
from ..timing import KeptOpen, first_pass, whole_job

if TYPE_CHECKING:
    import lhotse

GROUP = Group("Lhotse, tar and audio", "First passes from the page cache. Times are for one record.")
add = GROUP.add
_CUTS, _SHARDS, _SHARD_SIZE = 2048, 8, 256
_FRAME_SHIFT, _RATE = 0.01, 16000
_COLUMN = "fbank.npy"
_LHOTSE = "Lhotse's reader"


def features_of(rows: int, **storage: str) -> lhotse.Features:
    import lhotse

    timing = {"frame_shift": _FRAME_SHIFT, "sampling_rate": _RATE, "start": 0, "duration": rows / 100}
    return lhotse.Features(type="fbank", num_frames=rows, num_features=80, **timing, **storage)


@data.made
def cuts(stem: str, storage: str) -> None:
    import lhotse
    from lhotse.features.io import get_writer

    os.makedirs(stem, exist_ok=True)
    with (
        get_writer(storage)(f"{stem}/feats") as out,
        lhotse.CutSet.open_writer(f"{stem}/cuts.jsonl.gz") as manifest,
    ):
        for key, values in data.speech(_CUTS):
            place = {"storage_path": str(out.storage_path), "storage_key": out.write(key, values)}
            stored = features_of(len(values), storage_type=storage, **place)
            manifest.write(lhotse.MonoCut(key, start=0, duration=stored.duration, channel=0, features=stored))


def cached_folder(folder: str) -> None:
    pages.cache(*(path for path in Path(folder).rglob("*") if path.is_file()))


def indexed_cuts(storage: str) -> tuple[str, dict[str, lhotse.MonoCut]]:
    import lhotse

    manifest = cuts(storage) + "/cuts.jsonl.gz"
    mmfeat.index(manifest).close()
    cached_folder(cuts(storage))
    return manifest, {cut.id: cut for cut in lhotse.CutSet.from_file(manifest)}


class Loaded:
    """A table whose records a function loads."""

    def __init__(self, load: Callable[[str], np.ndarray]) -> None:
        self._load = load

    def __getitem__(self, key: str) -> np.ndarray:
        return self._load(key)


def cut_batches(storage: str) -> Result:
    manifest, by_id = indexed_cuts(storage)
    lengths = {key: cut.num_frames for key, cut in by_id.items()}
    theirs = KeptOpen(partial(peers.padded, Loaded(lambda key: by_id[key].load_features()), lengths=lengths))
    batches = data.grouped(data.shuffled(by_id), 32)
    return first_pass(races.anew(manifest, races.our_batch), {_LHOTSE: theirs}, batches, per=32)


def whole_cuts() -> Result:
    manifest, by_id = indexed_cuts("lilcom_chunky")
    theirs = KeptOpen(lambda key: by_id[key].load_features())
    return first_pass(races.anew(manifest, races.get), {_LHOTSE: theirs}, data.shuffled(by_id))


def load_crop(stored: Mapping[str, lhotse.Features], crop: Crop) -> np.ndarray:
    key, start = crop
    return stored[key].load(start / 100, CROP_ROWS / 100)


def cut_crops() -> Result:
    manifest, by_id = indexed_cuts("lilcom_chunky")
    theirs = KeptOpen(partial(load_crop, {key: cut.features for key, cut in by_id.items()}))
    crops = races.random_crops({key: cut.num_frames for key, cut in by_id.items()})
    return first_pass(races.anew(manifest, races.our_crop), {_LHOTSE: theirs}, crops)


def manifest_lengths() -> Result:
    import lhotse

    manifest, _ = indexed_cuts("lilcom_chunky")
    return whole_job(
        lambda: mmfeat.open(manifest).lengths,
        {_LHOTSE: lambda: [cut.num_frames for cut in lhotse.CutSet.from_file(manifest)]},
        per=_CUTS,
        reset=lambda: data.forget_sidecars(manifest),
    )


def plug_in() -> Result:
    from mmfeat.lhotse import MmfeatReader

    stem = data.utterances("CM")
    lengths = races.lengths_of(data.indexed(stem))

    def reader(storage: str) -> Callable[[Crop], np.ndarray]:
        stored = {
            key: features_of(lengths[key], storage_type=storage, storage_path=location, storage_key=key)
            for key, location in data.locations(stem).items()
        }
        return partial(load_crop, stored)

    theirs = {_LHOTSE: KeptOpen(reader("kaldiio"))}
    return first_pass(partial(reader, MmfeatReader.name), theirs, races.random_crops(lengths))


@data.made
def shards(stem: str) -> None:
    import webdataset

    os.makedirs(stem, exist_ok=True)
    with webdataset.ShardWriter(f"{stem}/shard-%03d.tar", maxcount=_SHARD_SIZE, verbose=0) as out:
        for key, values in data.speech(_SHARDS * _SHARD_SIZE):
            out.write({"__key__": key, _COLUMN: values, "txt": f"the words of {key}"})


def shard_paths() -> list[str]:
    return sorted(map(str, Path(shards()).glob("*.tar")))


def from_shards(ours: Callable[..., object], theirs: Callable[..., object], per: int) -> Result:
    """`theirs` takes a table, an item and the lengths."""
    from wids.wids import IndexedTarSamples

    pattern = shards() + "/shard-*.tar"
    with mmfeat.index(pattern, column=_COLUMN) as store:
        lengths = dict(zip(store, store.lengths.tolist(), strict=True))
    cached_folder(shards())
    places = {data.key(number): divmod(number, _SHARD_SIZE) for number in range(len(lengths))}

    def open_wids() -> Callable[[object], object]:
        # These are the readers under its ShardListDataset, less the cache and the search for a shard.
        readers = [IndexedTarSamples(path=path) for path in shard_paths()]

        def load(key: str) -> np.ndarray:
            shard, position = places[key]
            return np.load(readers[shard][position]["." + _COLUMN])

        return lambda item: theirs(Loaded(load), item, lengths)

    keys = data.shuffled(lengths)
    items: Sequence[object] = keys if per == 1 else data.grouped(keys, per)
    return first_pass(
        lambda: partial(ours, mmfeat.open(pattern, column=_COLUMN)), {"wids": open_wids}, items, per=per
    )


def index_shards() -> Result:
    paths = shard_paths()
    cached_folder(shards())

    def forget_sidecars() -> None:
        for sidecar in Path(shards()).glob("*.mmidx"):
            sidecar.unlink()

    def theirs() -> int:
        count = 0
        for path in paths:
            with tarfile.open(path, "r:") as shard:
                count += sum(member.name.endswith(_COLUMN) for member in shard)
        return count

    return whole_job(
        lambda: len(mmfeat.index(paths, column=_COLUMN)),
        {"`tarfile`": theirs},
        per=_SHARDS * _SHARD_SIZE,
        reset=forget_sidecars,
    )


@data.made
def recordings(stem: str) -> None:
    """100 recordings of a minute, each cut into ten segments."""
    import soundfile

    os.makedirs(stem, exist_ok=True)
    random = np.random.default_rng(10)
    with open(f"{stem}/wav.scp", "w") as scp, open(f"{stem}/segments", "w") as segments:
        for name in (f"rec{number:03}" for number in range(100)):
            soundfile.write(f"{stem}/{name}.wav", random.integers(-9000, 9000, 60 * _RATE, np.int16), _RATE)
            scp.write(f"{name} {stem}/{name}.wav\n")
            segments.writelines(f"{name}-{part} {name} {6 * part} {6 * part + 5}\n" for part in range(10))


def segments() -> Result:
    import soundfile

    scp, listing = recordings() + "/wav.scp", recordings() + "/segments"
    mmfeat.index(scp).close()
    cached_folder(recordings())
    lines = map(str.split, Path(listing).read_text().splitlines())
    places = {
        key: (f"{recordings()}/{name}.wav", int(start) * _RATE, int(end) * _RATE)
        for key, name, start, end in lines
    }

    def read_segment(key: str) -> np.ndarray:
        path, start, stop = places[key]
        samples, _ = soundfile.read(path, start=start, stop=stop, dtype="int16")
        return samples

    theirs = {"soundfile": KeptOpen(read_segment)}
    return first_pass(lambda: mmfeat.open(scp, segments=listing).read, theirs, data.shuffled(places))


add(
    "Batches of 32 `lilcom_chunky` cuts",
    partial(cut_batches, "lilcom_chunky"),
    2.5,
    6,
    lead="Batches of Lhotse's lilcom cuts",
)
add("One `lilcom_chunky` cut", whole_cuts)
add("200 rows of a `lilcom_chunky` cut", cut_crops)
add("Batches of 32 `numpy_files` cuts", partial(cut_batches, "numpy_files"))
add("First open of a cut manifest, and its lengths", manifest_lengths)
add("Lhotse plug-in: 2 seconds of a CM utterance", plug_in)
add("Batches of 32 npy members of tar shards", partial(from_shards, races.our_batch, peers.padded, 32), 2, 4)
add("`read` of one npy member", partial(from_shards, mmfeat.Store.read, lambda table, key, _: table[key], 1))
add("Index tar shards", index_shards, 5, 20)
add("`read` of a 5-second segment of a `wav.scp` recording", segments)
