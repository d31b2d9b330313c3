"""The caller's settings for fsspec, which hold credentials and so are never shown."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator, Mapping

from ..errors import UsageError, option

_SECRET_NAMES = re.compile("key|secret|token|pass|auth|credential|cookie|connection_string", re.IGNORECASE)


def _secrets(settings: Mapping[str, object]) -> Iterator[str]:
    for name, value in settings.items():
        if isinstance(value, Mapping):
            yield from _secrets(value)
        elif isinstance(value, str) and len(value) > 3 and _SECRET_NAMES.search(str(name)):
            yield value


class StorageOptions:
    """A file system's arguments, or several of those under their schemes. They pickle, since workers need them."""

    def __init__(self, settings: Mapping[str, object] | None = None) -> None:
        if not isinstance(settings, Mapping | None):
            raise UsageError(f"{option('storage_options')} takes a dict, not a {type(settings).__name__}")
        self._settings = dict(settings or {})

    def __repr__(self) -> str:
        return "<storage options>"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, StorageOptions) and self._settings == other._settings

    def __hash__(self) -> int:
        return len(self._settings)

    def for_scheme(self, scheme: str, all_schemes: Collection[str]) -> dict[str, object]:
        shared = {name: value for name, value in self._settings.items() if name not in all_schemes}
        own = self._settings.get(scheme)
        return shared | dict(own) if isinstance(own, Mapping) else shared

    def scrubbed(self, text: str) -> str:
        """A library's message, without any credential that it quotes."""
        for secret in _secrets(self._settings):
            text = text.replace(secret, "***")
        return text


NO_OPTIONS = StorageOptions()
