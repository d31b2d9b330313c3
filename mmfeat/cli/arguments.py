"""The command line's grammar."""

from __future__ import annotations

import argparse
import contextlib
import json
import re
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

from .. import __version__
from ..errors import printable
from ..urls import without_credentials
from . import corpus, looking


class _Parser(argparse.ArgumentParser):
    """Reports bad usage in one line."""

    def error(self, message: str) -> NoReturn:
        self.exit(
            2, f"{self.prog}: error: {printable(without_credentials(message))}; see {self.prog} --help\n"
        )


def _matching(pattern: str, example: str, convert: Callable[..., Any]) -> Callable[[str], Any]:
    def parse(text: str) -> Any:
        if not (found := re.fullmatch(pattern, text)):
            raise argparse.ArgumentTypeError(f"{text!r} is not like {example}")
        return convert(*found.groups())

    return parse


_MAY_BE_EMPTY = ("prefix", "index_dir")
_COLUMN = r"(?:(inputs|labels)=)?"
_raw = _matching(
    _COLUMN + r"([<>\w]+)[,:](\d+)", "float32,187 or labels=float32,187", lambda c, d, w: (c, (d, int(w)))
)
_pin = _matching(_COLUMN + r"(\d+)", "183 or labels=60", lambda column, number: (column, int(number)))
_range = _matching(r"(-?\d+)?:(-?\d+)?", "100:300", lambda *ends: slice(*(end and int(end) for end in ends)))
_one_column = _matching(r"(-?\d+)", "60 or 0:60", lambda text: slice(int(text), int(text) + 1 or None))
_count = _matching(r"([1-9]\d*)", "4", int)
_seconds = _matching(r"(\d*\.?\d+)", "0.01", float)


def _cols(text: str) -> slice:
    return _range(text) if ":" in text else _one_column(text)


def _json_object(text: str) -> dict[str, object]:
    with contextlib.suppress(ValueError):
        if isinstance(value := json.loads(text), dict):
            return value
    # The text is not quoted, since it may hold credentials.
    raise argparse.ArgumentTypeError('it is not a JSON object, such as {"anon": true}')


def _add_reading(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("reading").add_argument
    add(
        "--format",
        help="the input's format, or its kind of record where that is ambiguous (ints, token, ...)",
    )
    add(
        "--raw",
        type=_raw,
        action="append",
        default=[],
        metavar="[COLUMN=]DTYPE,WIDTH",
        help="for headerless files",
    )
    add("--column", help="which members of a tar or zip file (fbank.npy), or inputs or labels of a .lst list")
    add("--key-by", choices=("record", "stem", "path"), default="record", help="key records by their file")
    add(
        "--segments",
        metavar="FILE",
        help="cut the recordings into the utterances of this Kaldi segments file",
    )
    add("--root", metavar="DIR", help="where an scp's archives have moved to")
    add("--renamed", action="store_true", help="the scp's keys are unrelated to its archives'")
    add("--index-dir", metavar="DIR", help="keep sidecars here instead of beside the data")
    add("--salvage", action="store_true", help="keep the records before any damage")
    add("--duplicates", choices=("error", "first", "last"), default="error", help="for a key that repeats")
    add("--allow-pipes", action="store_true", default=None, help="run the shell commands in an scp")
    add("--allow-remote", action="store_true", default=None, help="follow the URLs in an scp or a manifest")
    add("--storage-options", type=_json_object, metavar="JSON", help="for fsspec, such as '{\"anon\": true}'")
    add("--io", choices=("auto", "mmap", "pread"), default="auto", help="whether to map files")


def _add_workers(parser: argparse.ArgumentParser) -> None:
    add = parser.add_mutually_exclusive_group().add_argument
    add("-j", "--jobs", type=_count, default=1, metavar="N", help="work in N processes")
    add("--scheduler", metavar="ADDRESS", help="work on the Dask cluster with this scheduler")


def _add_encoding(add: Callable[..., Any]) -> None:
    add(
        "--compress",
        type=int,
        choices=range(8),
        metavar="METHOD",
        help="Kaldi's method 1 to 7, or 0 to decompress",
    )
    add("--text", action="store_true", help="write Kaldi's text form")
    add("--keys", metavar="FILE", help="only the keys that start this file's lines")


def parse_arguments(argv: Sequence[str]) -> argparse.Namespace:
    parser = _Parser(
        prog="mmfeat",
        description="Random access to Kaldi archives and other feature files, where they lie.",
        epilog="A FILE may be an archive, an scp, a folder, a quoted glob, or ark:... or scp:... "
        "For convert, stats and cat it may also be - or 'ark:command |'.",
    )
    parser.add_argument("--version", action="version", version=f"mmfeat {__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(
        run: Callable[..., Any], *examples: str, files: str | None = None, workers: bool = False
    ) -> Any:
        summary = run.__doc__ or ""
        sub = commands.add_parser(
            run.__name__,
            help=summary[:1].lower() + summary[1:-1],
            description=summary,
            epilog="examples:\n" + "\n".join(f"  mmfeat {run.__name__} {example}" for example in examples),
            formatter_class=argparse.RawDescriptionHelpFormatter,
        )
        sub.set_defaults(run=run)
        if argv and argv[0] != run.__name__:  # Declaring every command's options would take milliseconds.
            return lambda *_, **__: None
        sub.add_argument("files", metavar="FILE", nargs=files or 1)
        _add_reading(sub)
        if workers:
            _add_workers(sub)
        return sub.add_argument

    add = command(corpus.index, "corpus.ark", "raw.*.ark --jobs 8 --scp feats.scp", files="+", workers=True)
    add("--scp", metavar="OUT", help="also export the scp that Kaldi would have written")

    add = command(looking.info, "feats.scp", "corpus.ark --json", files="+")
    add("--frame-shift", type=_seconds, metavar="SECONDS", help="for the hours (default: as stated, or 0.01)")
    add("--json", action="store_true", help="print one JSON object")

    add = command(looking.ls, "corpus.ark", "feats.scp --lengths > utt2num_frames", files="+")
    add("--lengths", "--utt2num-frames", action="store_true", help="print 'key rows', as in utt2num_frames")
    add("--prefix", help="only the keys that start with this")
    add("--json", action="store_true", help="print a JSON object a line")

    add = command(looking.show, "corpus.ark utt_001 --rows 0:10", "feats.scp utt_001 --plot utt.png")
    add("key", metavar="KEY")
    add(
        "--rows",
        type=_range,
        default=slice(None),
        metavar="START:STOP",
        help="as a Python slice; --rows=-5: for the last five",
    )
    add(
        "--cols",
        type=_cols,
        default=slice(None),
        metavar="START:STOP",
        help="as --rows, or one column's number",
    )
    add("--plot", metavar="PNG", help="draw features as a heat map, and a wave or a few columns as curves")
    add("--json", action="store_true", help="print one JSON object")

    add = command(
        looking.cat,
        "feats.scp utt_001 utt_002 | copy-feats ark:- ark,t:-",
        "corpus.ark --keys dev.list > dev.ark",
    )
    add("chosen", metavar="KEY", nargs="*", help="by default, every record")
    _add_encoding(add)

    add = command(
        corpus.convert,
        "feats.scp small.ark --scp small.scp --compress 2 --split 8 --jobs 8",
        "feats.scp npy/ --to npy",
        "'ark:gunzip -c feats.ark.gz |' small.ark --compress 2",
        "train.lst out/train/ --raw inputs=float32,297 --raw labels=float32,67 --normalize train_cmvn.npz",
        workers=True,
    )
    add("destination", metavar="DST", help="a file, or a folder that ends with /")
    add(
        "--to",
        metavar="FORMAT",
        help="ark, npz, npy, filetensor, fec, raw or headerless (default: by suffix)",
    )
    add("--scp", metavar="OUT", help="also write an scp")
    _add_encoding(add)
    add("--dtype", choices=("float16", "float32", "float64"), help="round reals to this")
    add("--suffix", help="of the files in a folder, such as .cmp")
    add("--split", type=_count, metavar="N", help="write N files")
    add("--normalize", metavar="STATS", help="subtract the means in this file of statistics")
    add(
        "--variance",
        action=argparse.BooleanOptionalAction,
        help="also scale (default: except for Kaldi's)",
    )
    add("--by", metavar="UTT2SPK", help="each key's speaker, for a CMVN table")
    add("--overwrite", action="store_true", help="replace what exists")

    add = command(
        corpus.stats,
        "feats.scp -o global_cmvn",
        "feats.scp --by utt2spk -o cmvn.ark --scp cmvn.scp",
        "train.lst --raw inputs=float32,297 --raw labels=float32,67 --pin labels=60 -o train_cmvn.npz",
        files="+",
        workers=True,
    )
    add("--by", metavar="UTT2SPK", help="for each speaker")
    add("-o", "--output", metavar="OUT", help="write Kaldi's CMVN form, or for .npz the TTS form")
    add("--scp", metavar="OUT", help="with --by, also write an scp")
    add("--text", action="store_true", help="write Kaldi's form as text")
    add(
        "--pin",
        type=_pin,
        action="append",
        default=[],
        metavar="[COLUMN=]N",
        help="leave this column as it is",
    )
    add("--json", action="store_true", help="print JSON")
    add("--overwrite", action="store_true", help="replace what exists")

    add = command(corpus.verify, "feats.scp", "'exp/*.ark' --jobs 8 --json", files="+", workers=True)
    add("--json", action="store_true", help="print a JSON object a problem")
    if argv and argv[0] in commands.choices:  # So that keys may follow options.
        parser = commands.choices[argv[0]]
        args, unknown = parser.parse_known_intermixed_args(argv[1:])
    else:
        args, unknown = parser.parse_known_args(argv)
    if unknown:  # What follows a mistyped option may be a secret.
        names = [word.partition("=")[0] for word in unknown if word.startswith("-")]
        parser.error(f"unrecognized arguments: {' '.join(names or unknown)}")
    # An unset shell variable must not turn an option off.
    if empty := [name for name, value in vars(args).items() if value == "" and name not in _MAY_BE_EMPTY]:
        parser.error(f"the value for {empty[0]!r} is empty")
    return args
