"""Files built from their byte layouts, with none of mmfeat's code, and the values they should give."""

import gzip
import io
import struct
import subprocess
import sys
import tarfile
import textwrap
import wave
import zipfile
from pathlib import Path
from typing import NamedTuple

import numpy as np

DATA = Path(__file__).parent / "data"


def reals(*shape, seed=0, dtype="f4"):
    return np.random.default_rng([seed, *shape]).normal(2, 5, shape).astype(dtype)


def same(value, expected):
    """Equal in shape, kind of number and every bit."""
    value, expected = np.asarray(value), np.asarray(expected)
    native = [array.astype(array.dtype.newbyteorder("=")) for array in (value, expected)]
    return (
        value.shape == expected.shape
        and native[0].dtype == native[1].dtype
        and native[0].tobytes() == native[1].tobytes()
    )


def python(code, *args, check=True, **options):
    """Run code in a new interpreter, where a signal cannot take the tests down."""
    prelude = f"import sys; sys.path.insert(0, {str(DATA.parent)!r})\nimport os, mmfeat, numpy as np\n"
    command = [sys.executable, "-c", prelude + textwrap.dedent(code), *map(str, args)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=600, **options)
    assert not check or done.returncode == 0, f"status {done.returncode}\n{done.stdout}\n{done.stderr}"
    return done


def cell(number):
    return struct.pack("<Bf" if isinstance(number, float) else "<Bi", 4, number)


def kaldi_record(array):
    if array.dtype.kind == "i":
        return b"\0B" + b"".join(map(cell, [len(array), *array.tolist()]))
    token = (b"D" if array.itemsize == 8 else b"F") + (b"M " if array.ndim == 2 else b"V ")
    return b"\0B" + token + b"".join(map(cell, array.shape)) + array.tobytes()


def text_record(array):
    if array.dtype.kind == "i":
        return "".join(f"{x} " for x in array).encode() + b"\n"
    rows = ["".join(f"{x:.9g} " for x in row) for row in np.atleast_2d(array)]
    body = "".join("\n  " + row for row in rows) if array.ndim == 2 and array.size else " " + "".join(rows)
    return f" [{body}]\n".encode()


def compressed_record(form, rows, cols, seed=0):
    """Random codes, and their values by Kaldi's formulas in plain NumPy."""
    random, f4, f8 = np.random.default_rng([form, rows, cols, seed]), np.float32, np.float64
    low, span = f4(random.normal(0, 20)), f4(random.uniform(1, 50))
    head = b"\0B" + (b"CM ", b"CM2 ", b"CM3 ")[form - 1] + struct.pack("<ffii", low, span, rows, cols)
    if form > 1:
        levels = 65535 if form == 2 else 255
        codes = random.integers(0, levels + 1, (rows, cols)).astype("<u2" if form == 2 else "u1")
        return head + codes.tobytes(), low + codes.astype(f4) * f4(f8(span) * (1.0 / levels))
    quantiles = np.sort(random.integers(0, 65536, (cols, 4)).astype("<u2"))
    codes = random.integers(0, 256, (cols, rows)).astype("u1")
    points = low + span * f4(1 / 65535) * quantiles.astype(f4)
    segment = (codes > 64).astype(int) + (codes > 192)
    bottom, top = (np.take_along_axis(points, segment + step, 1) for step in (0, 1))
    rise = (top - bottom) * (codes - np.array([0, 64, 192])[segment]).astype(f4)
    values = bottom.astype(f8) + rise.astype(f8) * (1.0 / np.array([64, 128, 63]))[segment]
    return head + quantiles.tobytes() + codes.tobytes(), np.ascontiguousarray(values.astype(f4).T)


def wave_record(samples, rate=8000):
    file = io.BytesIO()
    with wave.open(file, "wb") as out:
        out.setparams((samples.shape[1] if samples.ndim == 2 else 1, samples.itemsize, rate, 0, "NONE", ""))
        out.writeframes(samples.tobytes())
    return file.getvalue()


def posterior_record(dense):
    cells = [len(dense)]
    for row in dense:
        cells += [
            int(np.count_nonzero(row)),
            *(x for i in np.flatnonzero(row) for x in (int(i), float(row[i]))),
        ]
    return b"\0B" + b"".join(map(cell, cells))


def sparse_record(dense, marker=b"\0B"):
    vectors = (
        b"SV "
        + cell(len(row))
        + cell(int(np.count_nonzero(row)))
        + b"".join(cell(int(i)) + cell(float(row[i])) for i in np.flatnonzero(row))
        for row in dense
    )
    return marker + b"SM " + cell(len(dense)) + b"".join(vectors)


def example_record(features, targets):
    def member(name, count, matrix):
        return b"<NnetIo> %s <I1V> %s%s%s</NnetIo> " % (
            name,
            cell(count),
            b"\0" + b"\1" * (count - 1),
            matrix,
        )

    members = (
        member(b"input", len(features), kaldi_record(features)[2:]),
        member(b"output", len(targets), sparse_record(targets, b"")),
    )
    return b"\0B<Nnet3Eg> <NumIo> " + cell(2) + b"".join(members) + b"</Nnet3Eg> "


def ark(records):
    return b"".join(key.encode() + b" " + record for key, record in records.items())


def write_ark(path, arrays, scp=None, record=kaldi_record):
    """Write an archive, and perhaps its scp, from arrays or from records' bytes."""
    lines, data = [], bytearray()
    for key, value in arrays.items():
        data += key.encode() + b" "
        lines.append(f"{key} {path}:{len(data)}\n")
        data += value if isinstance(value, bytes) else record(value)
    Path(path).write_bytes(data)
    if scp:
        Path(scp).write_text("".join(lines))


def read_plain_ark(data):
    """A slow, obvious reader of FM, DM, FV and DV."""
    arrays, pos = {}, 0
    while pos < len(data):
        space = data.index(b" ", pos)
        token = data[space + 3 : space + 5].decode()
        rank = 2 if token[1] == "M" else 1
        shape = struct.unpack_from("<" + "xi" * rank, data, space + 6)
        start = space + 6 + 5 * rank
        array = np.frombuffer(data, {"F": "<f4", "D": "<f8"}[token[0]], int(np.prod(shape)), start)
        arrays[data[pos:space].decode()], pos = array.reshape(shape), start + array.nbytes
    return arrays


TENSOR_CODES = {
    "f4": 0x51,
    "f8": 0x53,
    "i4": 0x54,
    "u1": 0x55,
    "i2": 0x56,
    "i1": 0x57,
    "u4": 0x59,
    "u8": 0x5A,
    "i8": 0x5B,
}


def filetensor(array, order="<", code=None):
    dims = array.shape + (1,) * (3 - array.ndim)
    magic = 0x1E3D4C00 + (code or TENSOR_CODES[array.dtype.str[1:]])
    return (
        struct.pack(f"{order}{2 + len(dims)}i", magic, array.ndim, *dims)
        + np.asarray(array, array.dtype.newbyteorder(order)).tobytes()
    )


def fec(array, rates, header=14):
    packets, subframes, features = array.shape
    fields = (1, header, packets, 2 + 4 * subframes * features, 4 * features, subframes, features)
    body = b"".join(
        struct.pack("<h", rate) + packet[::-1].tobytes() for rate, packet in zip(rates, array, strict=True)
    )
    return struct.pack("<7H", *(field % 65536 for field in fields)).ljust(header, b"\xee") + body


def npy(array):
    np.save(file := io.BytesIO(), array)
    return file.getvalue()


def npz(arrays, method=zipfile.ZIP_STORED):
    (np.savez if method == zipfile.ZIP_STORED else np.savez_compressed)(file := io.BytesIO(), **arrays)
    return file.getvalue()


def tar(members, format=tarfile.PAX_FORMAT):
    """With only the two blocks of zeros at its end, so that tests can afford to cut it everywhere."""
    with tarfile.open(fileobj=(file := io.BytesIO()), mode="w", format=format) as out:
        for name, data in members.items():
            member = tarfile.TarInfo(name)
            member.size = len(data)
            out.addfile(member, io.BytesIO(data))
        size = file.tell()
    return file.getvalue()[: size + 1024]


def zipped(members, method=zipfile.ZIP_STORED):
    with zipfile.ZipFile(file := io.BytesIO(), "w") as out:
        for name, data in members.items():
            out.writestr(zipfile.ZipInfo(name), data, method)
    return file.getvalue()


def htk(array, order=">", compressed=False, checksum=False):
    """The file, and the values it holds."""
    rows, width, body = len(array), 4 * array.shape[1], array.astype(order + "f4").tobytes()
    if compressed:
        low, high = array.min(0), array.max(0)
        scale, shift = (65534 / (high - low)).astype("f4"), (32767 * (high + low) / (high - low)).astype("f4")
        codes = np.round(array * scale - shift).astype(order + "i2")
        rows, width = rows + 4, width // 2
        body = np.stack([scale, shift]).astype(order + "f4").tobytes() + codes.tobytes()
        array = (codes.astype("f4") + shift) / scale
    head = struct.pack(order + "iihH", rows, 100000, width, 9 | 0x400 * compressed | 0x1000 * checksum)
    return head + body + (struct.pack(">H", int.from_bytes(body) % 36897) if checksum else b""), array


class Case(NamedTuple):
    """A file of one format. `is_view` says whether its values are views of a map."""

    name: str
    data: bytes
    values: dict
    is_view: bool = False
    options: dict = {}  # noqa: RUF012

    def write(self, data=None):
        Path(self.name).unlink(missing_ok=True)
        Path(self.name).write_bytes(self.data if data is None else data)
        return self.name


def _cases():
    matrices = {"b": reals(7, 3), "empty": np.zeros((0, 0), "f4"), "á-2": reals(19, 3), "a": reals(1, 3)}
    vectors = {"v": reals(5), "empty": reals(0), "w": reals(1)}
    ints = {
        "i": np.array([3, -7, 2**31 - 1, 0], "i4"),
        "empty": np.zeros(0, "i4"),
        "one": np.array([5], "i4"),
        "zeros": np.zeros(3, "i4"),
    }
    doubles = {key: value.astype("f8") for key, value in (matrices | {"v": reals(4)}).items()}
    for name, values in ("fm", matrices), ("fv", vectors), ("doubles", doubles), ("ints", ints):
        yield Case(
            f"{name}.ark",
            ark({key: kaldi_record(value) for key, value in values.items()}),
            values,
            name != "ints",
        )
    for name, values in ("fm", matrices), ("fv", vectors), ("ints", ints):
        yield Case(f"{name}.txt", ark({key: text_record(value) for key, value in values.items()}), values)
    for form in 1, 2, 3:
        made = {
            "x": compressed_record(form, 37, 5),
            "y": compressed_record(form, 2, 19),
            "z": compressed_record(form, 1, 1),
        }
        yield Case(
            f"cm{form}.ark",
            ark({key: pair[0] for key, pair in made.items()}),
            {key: pair[1] for key, pair in made.items()},
        )
    cm = compressed_record(1, 9, 2)
    mixed = {
        "m": kaldi_record(reals(2, 2)),
        "t": text_record(reals(3, 2)),
        "c": cm[0],
        "i": kaldi_record(ints["i"]),
        "j": text_record(ints["i"]),
    }
    yield Case(
        "mixed.ark",
        ark(mixed),
        {"m": reals(2, 2), "t": reals(3, 2), "c": cm[1], "i": ints["i"], "j": ints["i"]},
    )
    yield Case("final.mat", kaldi_record(reals(4, 3)), {"final": reals(4, 3)}, True)
    waves = {"mono": reals(21, dtype="i2"), "empty": np.zeros(0, "i2"), "stereo": reals(9, 2, dtype="i2")}
    yield Case("wav.ark", ark({key: wave_record(value) for key, value in waves.items()}), waves, True)
    bytes_wave = np.arange(100, 130, dtype="u1").reshape(-1, 2)
    yield Case("bytes.ark", ark({"u": wave_record(bytes_wave)}), {"u": (bytes_wave.astype("i2") - 128) * 256})
    dense = {"p": np.array([[0, 0.25, 0.75], [0, 0, 0], [1, 0, 0]], "f4"), "q": np.array([[0, 0, 0.5]], "f4")}
    yield Case("post.ark", ark({key: posterior_record(value) for key, value in dense.items()}), dense)
    yield Case("smat.ark", ark({key: sparse_record(value) for key, value in dense.items()}), dense)
    pairs = {"p": np.array([[1, 4], [2, 9], [7, 3]], "i4"), "q": np.array([[5, 6]], "i4")}
    yield Case(
        "pairs.ark",
        ark({key: b"\0B" + b"".join(map(cell, [len(x), *x.ravel().tolist()])) for key, x in pairs.items()}),
        pairs,
    )
    arrays = {
        "cube": reals(4, 3, 2),
        "empty": reals(0, 3),
        "by-column": np.asfortranarray(reals(5, 4, dtype=">f8")),
    }
    yield Case(
        "npy.ark",
        ark({key: b"NPY\2" + struct.pack("<H", len(npy(x))) + npy(x) for key, x in arrays.items()}),
        arrays,
        True,
    )
    yield Case("stored.npz", npz(arrays), arrays, True)
    yield Case("deflated.npz", npz(arrays, zipfile.ZIP_DEFLATED), arrays)
    members = {
        "./sp0.9-a.fbank.npy": npy(reals(6, 3)),
        "./sp0.9-a.txt": b"hello",
        "é.fbank.npy": npy(reals(2, 3)),
    }
    yield Case("npy.tar", tar(members), {"sp0.9-a": reals(6, 3), "é": reals(2, 3)}, True)
    lilcom = (DATA / "sample.llc").read_bytes(), np.load(DATA / "sample.llc.npy")
    yield Case("lilcom.tar", tar({"a.llc": lilcom[0]}), {"a": lilcom[1]})
    members = {f"{key}.wav": wave_record(value) for key, value in waves.items()} | {"mono.txt": b"hello"}
    yield Case("stored.zip", zipped(members), waves, True)
    yield Case("deflated.zip", zipped(members, zipfile.ZIP_DEFLATED), waves)
    yield Case("cube.NPY", npy(reals(6, 2, 3)), {"cube": reals(6, 2, 3)}, True)
    yield Case(
        "images.ft",
        filetensor(reals(5, 2, 2, 3, dtype="u1")),
        {"images": reals(5, 2, 2, 3, dtype="u1")},
        True,
    )
    tensors = [reals(4, 3, dtype="f8"), reals(0, 2), reals(6, dtype="i2")]
    yield Case(
        "many.mat",
        b"".join(filetensor(x, ">") for x in tensors),
        {f"many/{i}": x for i, x in enumerate(tensors)},
        True,
    )
    yield Case("call.fec", fec(reals(5, 3, 2), range(5), 20), {"call": reals(5, 3, 2)}, True)
    yield Case("utt.cmp", reals(6, 4).tobytes(), {"utt": reals(6, 4)}, True, {"raw": ("float32", 4)})
    yield Case(
        "headed.cmp",
        struct.pack("<ii", 5, 3) + reals(5, 3, dtype="f8").tobytes(),
        {"headed": reals(5, 3, dtype="f8")},
        True,
    )
    for name, how in (
        ("plain", {}),
        ("little", {"order": "<"}),
        ("packed", {"compressed": True, "checksum": True}),
    ):
        data, values = htk(reals(8, 3), **how)
        yield Case(f"{name}.mfc", data, {name: values}, name != "packed")


PLAIN_CASES = list(_cases())
# Two members, as `cat a.gz b.gz` makes.
GZIP_CASES = [
    case._replace(
        name=case.name + ".gz",
        data=gzip.compress(case.data[:30], mtime=0) + gzip.compress(case.data[30:], mtime=0),
        is_view=False,
    )
    for case in PLAIN_CASES
]
CASES = PLAIN_CASES + GZIP_CASES
BY_NAME = {case.name: case for case in CASES}
