"""Finding a fresh sidecar, and saving a new one without ever replacing one that is fresh.

On NFS, replacing a file kills the readers on other hosts that have mapped it. So a table made with other
options takes another name, and whatever is learnt later goes into a companion: a sidecar that names its base.
"""

from __future__ import annotations

import contextlib
import itertools
import json
import zlib
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ..errors import Error, marked, warn
from ..formats.listing import decode_key
from ..options import Options
from ..storage.overlap import overlapped
from ..storage.storages import Storages
from ..storage.version import Version, current_stamp
from ..storage.whole import MAP_FROM
from ..urls import is_url, without_query
from . import sidecar as sidecars
from .content import hints_for
from .files import VERSION_FIELDS, Role, same_content
from .header import Header
from .inputs import Inputs
from .sidecar import DamagedSidecar, Pieces, Sections, Sidecar
from .table import Table

# New stamps are saved once comparing digests costs more than this many bytes, or their like in opens.
_RESTAMP_FROM = 4 << 20
_BYTES_PER_OPEN = 1 << 16


class Finding(NamedTuple):
    """What a search for a sidecar found."""

    state: str
    """``fresh``, ``missing``, ``stale`` or ``damaged``."""
    table: Table | None = None
    damage: str = ""


class Catalog:
    """The sidecars of some inputs, opened with some options."""

    def __init__(self, inputs: Inputs, options: Options) -> None:
        self.inputs, self.options = inputs, options
        self._hints = hints_for(inputs.anchor, options)
        declared = zlib.crc32(" ".join(each or "-" for each in inputs.declared).encode())
        shaping = options.format, self._hints.kind, options.raw, options.column, options.keys, options.renamed
        self.table_options = json.dumps([*shaping, declared])
        variant = f"{self.table_options} {options.duplicates} {options.salvage}"
        self._is_remote = is_url(inputs.sidecar)
        tag = f"{zlib.crc32(variant.encode()):08x}"
        self._names = inputs.sidecar, sidecars.companion_name(inputs.sidecar, tag)

    def _load(self, path: str) -> Sidecar | None:
        return sidecars.load(path, may_map=self.options.io != "pread")

    def _suits_options(self, header: Header) -> bool:
        return (
            header.options == self.table_options
            and header.stem in (None, self._hints.stem)
            and header.duplicates in (None, self.options.duplicates)
            and all(self.inputs.may_salvage(file, self.options) for file, _ in header.damage)
        )

    def _is_current(self, table: Table) -> bool:
        """Whether the table was made of these very files, as they are now."""
        inputs, files = self.inputs, table.input_files()
        names = table.sidecar.read("names", 0, int(files["name_start"][-1]) + int(files["name_nbytes"][-1]))
        if table.header.base is not None or decode_key(names).split("\0") != inputs.saved_names():
            return False
        if len(files) != len(inputs.names) or table.header.stem not in (None, self._hints.stem):
            return False
        # A server with neither ETags nor times cannot vouch for a sidecar.
        is_unsure = self._is_remote and any(
            is_url(inputs.path(n)) for n in np.flatnonzero(files["stamp"] == 0).tolist()
        )
        return not is_unsure and not self.has_changed(table)

    def has_changed(self, table: Table) -> bool:
        """Whether any input is no longer the version that the table was made of."""
        files = table.input_files()
        is_list = [role == Role.LIST for role in files["role"].tolist()]
        known = list(map(Version._make, files[VERSION_FIELDS].tolist()))
        costs = [
            version.size if whole else _BYTES_PER_OPEN for version, whole in zip(known, is_list, strict=True)
        ]
        # After a corpus has been copied, each file's stamp differs, and its digest has to be compared.
        may_be_restamped = sum(costs) > _RESTAMP_FROM and not self._is_remote
        costliest = costs.index(max(costs))
        is_restamped = (
            may_be_restamped and current_stamp(self.inputs.path(costliest)) != known[costliest].stamp
        )
        restamped = self.companion(table, "stamps") if is_restamped else None
        if restamped and len(stamps := restamped.array("stamps", "<i8").tolist()) == len(known):
            known = [version._replace(stamp=stamp) for version, stamp in zip(known, stamps, strict=True)]
        stamps_now = []
        storages, paths = Storages(self.options.storage_options), self._data()
        storages.survey(paths)
        for version in overlapped(
            lambda n: storages.of(paths[n]).confirm(paths[n], known[n], whole=is_list[n]), range(len(files))
        ):
            if version is None:
                return True
            stamps_now.append(version.stamp)
        is_new = (version.stamp != now for version, now in zip(known, stamps_now, strict=True))
        if sum(itertools.compress(costs, is_new)) > _RESTAMP_FROM:
            self.save_companion(table, "stamps", Header(), {"stamps": np.array(stamps_now, "<i8")})
        return False

    def _is_shared(self) -> bool:
        """Whether a sidecar can lie beside remote files. A URL with a query, such as a signed one, has no beside."""
        return self._is_remote and without_query(self.inputs.sidecar) == self.inputs.sidecar

    def _download(self, url: str) -> Sidecar | None:
        try:
            sidecar = Sidecar(Storages(self.options.storage_options).remote.read(url))
        except Error:
            return None
        sidecar.check_all()
        return sidecar

    def _keep_copy(self, downloaded: Sidecar, name: str) -> Sidecar:
        """A copy on this machine spares later opens the download, and processes share its memory."""
        with contextlib.suppress(OSError, Error, DamagedSidecar):
            path = sidecars.save([downloaded.buffer], name, self.options.index_dir, [name], lambda _: False)
            if (copy := self._load(path)) and copy.digest() == downloaded.digest():
                return copy
        return downloaded

    def publish(self, base: Table, shapes: Table | None) -> None:
        if not self._is_shared() or self.options.index_dir:
            return
        tables = {self._name_of(base): base, self._companion_name(base, "shapes"): shapes}
        for url, table in tables.items():
            if table is None:
                continue
            with contextlib.suppress(DamagedSidecar):
                if (theirs := self._download(url)) and theirs.digest() == table.sidecar.digest():
                    continue
            try:
                Storages(self.options.storage_options).remote.write(url, table.sidecar.buffer[:])
            except Error:  # The store is read-only, and the sidecar stays in the user's cache.
                return

    def _paths(self) -> Iterator[tuple[int, str]]:
        """For each place, the usual name there as number 0, and the name for these options as number 1."""
        places = [sidecars.places(name, self.options.index_dir) for name in self._names]
        for paths in zip(*places, strict=True):
            yield from enumerate(paths)
        if self._is_shared():
            yield from enumerate(self._names)

    def find(self) -> Finding:
        finding = Finding("missing")
        for number, path in self._paths():
            # The second name is given only when the usual one is taken, and on a mount each look is a request.
            if number and finding.state == "missing":
                continue
            try:
                if (sidecar := self._download(path) if is_url(path) else self._load(path)) is None:
                    continue
                table, header = Table(sidecar), sidecar.header
                is_suitable = header.inputs == len(self.inputs.names) and self._suits_options(header)
                if is_suitable and self._is_current(table):
                    return Finding("fresh", Table(self._keep_copy(sidecar, path)) if is_url(path) else table)
                finding = Finding("stale")
            except sidecars.OtherVersion:
                finding = Finding("stale")
            except DamagedSidecar as damage:
                finding = Finding("damaged", None, f"{path} {damage}")
        return finding

    def _sound_table_at(self, path: str) -> Table | None:
        with contextlib.suppress(DamagedSidecar):
            if (sidecar := self._load(path)) is not None and self._is_current(table := Table(sidecar)):
                table.check_all()
                return table
        return None

    def _data(self) -> list[str]:
        return [self.inputs.path(number) for number in range(len(self.inputs.names))]

    def _as_saved(self, pieces: Pieces, path: str | None) -> Sidecar:
        """The sidecar that was just made: mapped if that can be, so that processes share its memory."""
        with contextlib.suppress(DamagedSidecar):
            if (
                path
                and pieces.nbytes >= MAP_FROM
                and (saved := self._load(path))
                and saved.digest() == pieces.digest
            ):
                return saved
        return Sidecar(b"".join(pieces), path)

    def save(self, header: Header, sections: Sections) -> Table:
        """Save a new table, unless another process has just saved the same one."""
        pieces = Pieces(header._replace(options=self.table_options), sections)
        kept: list[Table] = []

        def keep(path: str) -> bool:
            kept[:] = [] if (table := self._sound_table_at(path)) is None else [table]
            return bool(kept)

        path = None
        try:
            for name in self._names:
                kept.clear()
                path = sidecars.save(pieces, name, self.options.index_dir, self._data(), keep)
                if not kept:
                    break
                if self._suits_options(kept[0].header):
                    return kept[0]
        except (OSError, Error) as error:
            warn(
                f"no sidecar could be saved, so every open will scan again ({marked(error)}); set MMFEAT_INDEX_DIR"
            )
        return Table(self._as_saved(pieces, path), is_sound=True)

    def _name_of(self, base: Table) -> str:
        is_usual = (base.sidecar.path or "") in sidecars.places(self._names[0], self.options.index_dir)
        return self._names[0 if is_usual else 1]

    def _companion_name(self, base: Table, tag: str) -> str:
        return sidecars.companion_name(self._name_of(base), tag)

    def companion_paths(self, base: Table, tag: str) -> Iterator[str]:
        return sidecars.places(self._companion_name(base, tag), self.options.index_dir)

    def _companion_at(self, path: str, base: Table, tag: str) -> Sidecar | None:
        # Only shapes are large enough to share. What is not mapped is checked whole as it is loaded.
        sidecar = self._load(path) if tag == "shapes" else sidecars.load(path, may_map=False)
        return sidecar if sidecar and sidecar.header.base == base.sidecar.digest() else None

    def companion(self, base: Table, tag: str) -> Sidecar | None:
        """The base's companion of that kind: ``shapes``, ``order`` or ``stamps``."""
        for path in self.companion_paths(base, tag):
            with contextlib.suppress(DamagedSidecar):
                sidecar = self._companion_at(path, base, tag)
                if sidecar and (tag == "shapes" or tag in sidecar.header.sections):
                    return sidecar
        if tag == "shapes" and self._is_shared():
            with contextlib.suppress(DamagedSidecar):
                sidecar = self._download(url := self._companion_name(base, tag))
                if sidecar and sidecar.header.base == base.sidecar.digest():
                    return self._keep_copy(sidecar, url)
        return None

    def save_companion(self, base: Table, tag: str, header: Header, sections: Sections) -> Sidecar:
        pieces = Pieces(header._replace(base=base.sidecar.digest()), sections)

        def keep(path: str) -> bool:
            with contextlib.suppress(DamagedSidecar):
                if tag == "shapes" and (theirs := self._companion_at(path, base, tag)):
                    theirs.check_all()
                    table, files, rows = (
                        Table(theirs),
                        np.asarray(sections["files"]),
                        np.asarray(sections["rows"]),
                    )
                    return same_content(table.files, files) and np.array_equal(table.rows, rows)
            return False

        path, name = None, self._companion_name(base, tag)
        with contextlib.suppress(OSError, Error):  # The base has warned, if there is no place for sidecars.
            path = sidecars.save(pieces, name, self.options.index_dir, self._data(), keep)
        return self._as_saved(pieces, path)
