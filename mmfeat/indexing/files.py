"""The files of a table: those that the caller named, and those that their lines name."""

from __future__ import annotations

import enum
from typing import NamedTuple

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
FILE = np.dtype([(name, "<i8") for name in (*Version._fields, "role", "parent", *_LOCATING)])
VERSION_FIELDS = list(Version._fields)


class File(NamedTuple):
    """One row of the `files` section."""

    name: str
    role: Role
    version: Version = UNSEEN
    parent: int = 0
    """The list that names it."""
    gzip: Checkpoints | None = None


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


def read_file(sidecar: Sidecar, number: int) -> File:
    """Raises `DamagedSidecar` unless the bytes that it uses are sound."""
    row = np.frombuffer(sidecar.read("files", number * FILE.itemsize, FILE.itemsize), FILE).item()
    *version, role, parent, name_start, name_nbytes, inflated_size, gzip_start, gzip_nbytes = row
    inputs, name = sidecar.header.inputs, sidecar.read("names", name_start, name_nbytes)
    roles = (Role.DATA, Role.LIST, Role.SKIPPED) if number < inputs else (Role.TARGET, Role.COMMAND)
    if role not in roles or not 0 <= parent < inputs or b"\0" in name:
        raise DamagedSidecar(f"describes file {number} impossibly")
    gzip = None
    if inflated_size >= 0:
        gzip = Checkpoints(inflated_size, sidecar.read("gzip", gzip_start, gzip_nbytes))
    return File(decode_key(name), Role(role), Version(*version), parent, gzip)
