"""The names of ``kaldiio.highlevel``."""

from .files import open_like_kaldi, parse_specifier
from .loading import ReadHelper, load_ark, load_scp_sequential
from .saving import WriteHelper, save_ark

__all__ = [
    "ReadHelper",
    "WriteHelper",
    "load_ark",
    "load_scp_sequential",
    "open_like_kaldi",
    "parse_specifier",
    "save_ark",
]
