"""The jobs on Kaldi's files that several groups time, each on data of its own."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path

import kaldi_native_io
import numpy as np

import mmfeat

from . import data, peers
from .folders import output
from .peers import MATRIX, NATIVE, Records, Table
from .processes import FirstCall, run
from .rows import US, Result
from .timing import (
    Agreement,
    Item,
    KeptOpen,
    Opener,
    close,
    first_pass,
    in_turn,
    require_agreement,
    seconds_of,
    whole_job,
)

Crop = tuple[str, int]
"""A key and a first row."""
CROP_ROWS = 200
# A module to import, and an expression for the table of embeddings that `scp` names. The others open more slowly.
TABLES_IN_NEW_PROCESS = {
    US: ("mmfeat", "mmfeat.open({scp!r})"),
    NATIVE: ("kaldi_native_io", "kaldi_native_io.RandomAccessFloatVectorReader('scp:' + {scp!r})"),
    "kaldiio": ("kaldiio", "kaldiio.load_scp({scp!r})"),
}


def lengths_of(source: str) -> dict[str, int]:
    with mmfeat.open(source) as store:
        return dict(zip(store, store.lengths.tolist(), strict=True))


def shuffled_keys(source: str) -> list[str]:
    with mmfeat.open(source) as store:
        return data.shuffled(store)


def random_crops(lengths: Mapping[str, int], rows: int = CROP_ROWS) -> list[Crop]:
    """One of each record, shuffled."""
    random = np.random.default_rng(0)
    return [(key, int(random.integers(lengths[key] - rows + 1))) for key in data.shuffled(lengths)]


def anew(source: str, read: Callable[[mmfeat.Store, Item], object], io: str = "auto") -> Opener[Item]:
    return lambda: partial(read, mmfeat.open(source, io=io))


def each_peer(tables: Mapping[str, Table], read: Callable[[Table, Item], object]) -> dict[str, Opener[Item]]:
    return {name: KeptOpen(partial(read, table)) for name, table in tables.items()}


def get(table: Table, key: str) -> np.ndarray:
    return table[key]


def our_crop(store: mmfeat.Store, crop: Crop) -> object:
    key, start = crop
    return store[key, start : start + CROP_ROWS]


def their_crop(table: Table, crop: Crop) -> np.ndarray:
    key, start = crop
    return table[key][start : start + CROP_ROWS]


def our_batch(store: mmfeat.Store, keys: Sequence[str]) -> np.ndarray:
    values, _ = store.batch(keys)
    return values


def by_key(
    stem: str,
    kind: str = MATRIX,
    read: Callable[[mmfeat.Store, str], object] = get,
    *,
    but: Sequence[str] = (),
    io: str = "auto",
    agree: Agreement = close,
) -> Result:
    scp = data.indexed(stem)
    theirs = each_peer(peers.tables(scp, kind, but), get)
    return first_pass(anew(scp, read, io), theirs, shuffled_keys(scp), agree=agree)


def crops(stem: str, read: Callable[[mmfeat.Store, Crop], object] = our_crop) -> Result:
    scp = data.indexed(stem)
    return first_pass(
        anew(scp, read), each_peer(peers.tables(scp), their_crop), random_crops(lengths_of(scp))
    )


def padded_batches(stem: str, cols: int = 80) -> Result:
    scp = data.indexed(stem)
    lengths = lengths_of(scp)
    theirs = each_peer(peers.tables(scp), partial(peers.padded, lengths=lengths, cols=cols))
    return first_pass(anew(scp, our_batch), theirs, data.grouped(data.shuffled(lengths), 32), per=32)


def embedding_batches(scp: str, size: int) -> Result:
    theirs = each_peer(peers.tables(scp, peers.VECTOR), peers.stacked)
    return first_pass(anew(scp, our_batch), theirs, data.grouped(shuffled_keys(scp), size), per=size)


def items(ark: str) -> Records:
    return mmfeat.open(ark).items()


def in_order(
    stem: str, ours: Callable[[str], Records], kind: str = MATRIX, but: Sequence[str] = ()
) -> Result:
    def one_pass(start: Callable[[str], Records]) -> object:
        return peers.drain(start(ark))

    ark = data.indexed(stem, ".ark")
    theirs = {name: partial(one_pass, start) for name, start in peers.passes(kind, but).items()}
    return whole_job(partial(one_pass, ours), theirs, per=len(mmfeat.open(ark)))


def opening(stem: str, count: int, *, indexed: bool, but: Sequence[str] = ()) -> Result:
    """Opening an scp of embeddings and reading one, as the first call of a process."""
    scp, values = data.indexed(stem) if indexed else data.cached(stem) + ".scp", {}

    def measure(name: str) -> float:
        if name == US and not indexed:
            data.forget_sidecars(scp, stem + ".ark")
        module, table = TABLES_IN_NEW_PROCESS[name]
        call = FirstCall(
            f"import {module}", f"table = {table.format(scp=scp)}; value = table[{data.key(count // 2)!r}]"
        )
        values[name] = call.value
        require_agreement(close(values[US], call.value), name)
        return call.seconds

    return in_turn({name: partial(measure, name) for name in TABLES_IN_NEW_PROCESS if name not in but})


def indexing(stem: str, program: str, *, first_call: bool = False) -> Result:
    """Against a Kaldi program that reads the archive and writes nothing."""
    ark, count = data.cached(stem) + ".ark", Path(stem + ".scp").read_bytes().count(b"\n")

    def ours() -> float:
        data.forget_sidecars(ark)
        if first_call:
            return FirstCall("import mmfeat", f"value = len(mmfeat.index({ark!r}))").seconds / count
        return seconds_of(lambda: mmfeat.index(ark)) / count

    def theirs() -> float:
        return seconds_of(lambda: run(program, f"ark:{ark}", "ark:/dev/null")) / count

    data.forget_sidecars(ark)
    require_agreement(len(mmfeat.index(ark)) == count, "Kaldi's scp")
    return in_turn({US: ours, program: theirs})


def same_bytes(one: str, other: str) -> bool:
    return os.path.getsize(one) > 0 and Path(one).read_bytes() == Path(other).read_bytes()


def same_records(one: str, other: str) -> bool:
    return close(list(mmfeat.stream(one)), list(mmfeat.stream(other)))


def writing(
    stem: str, kind: str, *, compress: int | None = None, text: bool = False, at_once: int | None = None
) -> Result:
    """We also sync to the disk and save a sidecar, which the peers do not. `at_once` sizes `write_many`."""
    records = dict(mmfeat.stream(stem + ".ark"))
    groups = data.grouped(list(records), at_once) if at_once else []
    blocks = [(list(keys), np.stack([records[key] for key in keys])) for keys in groups]

    def ours() -> str:
        with mmfeat.Writer(output("ours.ark"), scp=output("ours.scp"), compress=compress, text=text) as out:
            if at_once:
                for keys, block in blocks:
                    out.write_many(keys, block)
            else:
                for key, value in records.items():
                    out[key] = value
        return output("ours.ark")

    def native() -> str:
        method = [kaldi_native_io.CompressionMethod(compress)] if compress else []
        writer = getattr(kaldi_native_io, f"{'CompressedMatrix' if compress else kind}Writer")
        with writer(f"ark,{'t,' * text}scp:{output('native.ark')},{output('native.scp')}") as out:
            for key, value in records.items():
                out.write(key, value, *method)
        return output("native.ark")

    def save_ark(name: str) -> str:
        peers.KALDIIOS[name].save_ark(output(f"{name}.ark"), records, scp=output(f"{name}.scp"))
        return output(f"{name}.ark")

    # The Python peers compress to other bytes than Kaldi's, and write text more slowly.
    others = {} if compress or text else {name: partial(save_ark, name) for name in peers.KALDIIOS}
    agree = same_records if text else same_bytes
    return whole_job(ours, {NATIVE: native, **others}, per=len(records), agree=agree)
