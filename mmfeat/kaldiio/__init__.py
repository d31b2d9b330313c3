"""kaldiio's interface over mmfeat: ``import mmfeat.kaldiio as kaldiio``.

Values are plain writable arrays, and ``(rate, array)`` for audio. ``docs/kaldiio.md`` lists the differences.
"""

from . import highlevel, matio, utils
from .files import open_like_kaldi, parse_specifier
from .loading import ReadHelper, load_ark, load_mat, load_scp, load_scp_sequential, load_wav_scp
from .saving import WriteHelper, save_ark, save_mat

# Programs compare this to learn which of kaldiio's features they have.
__version__ = "2.18.1"

__all__ = [
    "ReadHelper",
    "WriteHelper",
    "highlevel",
    "load_ark",
    "load_mat",
    "load_scp",
    "load_scp_sequential",
    "load_wav_scp",
    "matio",
    "open_like_kaldi",
    "parse_specifier",
    "save_ark",
    "save_mat",
    "utils",
]
