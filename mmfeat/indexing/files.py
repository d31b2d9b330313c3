"""The files of a table: those that the caller named, and those that their lines name."""

from __future__ import annotations

import enum
from collections.abc import Mapping
from typing import NamedTuple, TypeVar

import numpy as np

from ..formats.listing import decode_key, encode_key
from ..storage.gzip import Checkpoints
from ..storage.version import UNSEEN, Version
from .sidecar import DamagedSidecar, Sections, Sidecar


class Role(enum.IntEnum):
    """What a file is to its table. The caller names the first three, and a list names the last two."""

    DATA = 0
    LIST = 1
    SKIPPED = 2
    TARGET = 3
    COMMAND = 4


_LOCATING = ("name_start", "name_nbytes", "inflated_size", "gzip_start", "gzip_nbytes")
_FIELDS = (*Version._fields, "role", "parent", *_LOCATING)
FILE = np.dtype([(name, "<i8") for name in _FIELDS])
VERSION_FIELDS = list(Version._fields)

Number = TypeVar("Number", int, np.ndarray)


class File(NamedTuple):
    """One row of the `files` section."""

    name: str
    role: Role
    version: Version = UNSEEN
    parent: int = 0
    """The list that names it."""
    gzip: Checkpoints | None = None


def same_content(files: np.ndarray, others: np.ndarray) -> bool:
    """Whether two `files` sections are of the same bytes. Stamps do not count, since they differ by host."""
    content = ["size", "mtime_ns", "digest"]
    return np.array_equal(files[content], others[content])


def pack_files(files: list[File]) -> Sections:
    rows, names, checkpoints = [], bytearray(), bytearray()
    for file in files:
        name = encode_key(file.name)
        size, points = file.gzip or (-1, b"")
        locating = len(names), len(name), size, len(checkpoints), len(points)
        rows.append((*file.version, file.role, file.parent, *locating))
        names += name + b"\0"
        checkpoints += points
    return {"files": np.array(rows, FILE), "names": names, "gzip": checkpoints}


def _are_possible(file: Mapping[str, Number], is_input: Number, sidecar: Sidecar) -> Number:
    """For the fields of one file, and for arrays of them alike."""

    def lies_in(section: str, start: Number, nbytes: Number) -> Number:
        return (start >= 0) & (nbytes >= 0) & (start <= sidecar.size(section) - nbytes)

    role, parent = file["role"], file["parent"]
    return (
        ((role >= 0) & (role <= Role.COMMAND) & ((role < Role.TARGET) == is_input))
        & ((parent >= 0) & (parent < sidecar.header.inputs))
        & lies_in("names", file["name_start"], file["name_nbytes"])
        & lies_in("gzip", file["gzip_start"], file["gzip_nbytes"])
    )


def check_files(sidecar: Sidecar) -> None:
    files = sidecar.array("files", FILE)
    is_input = np.arange(len(files)) < sidecar.header.inputs
    if not _are_possible({name: files[name] for name in _FIELDS}, is_input, sidecar).all():
        raise DamagedSidecar("describes a file impossibly")


def read_file(sidecar: Sidecar, number: int) -> File:
    """Raises `DamagedSidecar` unless the bytes that it uses are sound."""
    row = np.frombuffer(sidecar.read("files", number * FILE.itemsize, FILE.itemsize), FILE).item()
    file = dict(zip(_FIELDS, row, strict=True))
    if not _are_possible(file, number < sidecar.header.inputs, sidecar):
        raise DamagedSidecar("describes a file impossibly")
    name = sidecar.read("names", file["name_start"], file["name_nbytes"]).partition(b"\0")[0]
    gzip = None
    if file["inflated_size"] >= 0:
        gzip = Checkpoints(
            file["inflated_size"], sidecar.read("gzip", file["gzip_start"], file["gzip_nbytes"])
        )
    return File(
        decode_key(name), Role(file["role"]), Version(*row[: len(VERSION_FIELDS)]), file["parent"], gzip
    )
