"""Coverage-guided fuzzing of one parser: `python tests/fuzz.py TARGET CORPUS_DIR -max_total_time=180`.

Needs atheris. Any exception that is not an `mmfeat.Error` is a fault, and so is a signal.
"""

import contextlib
import io
import json
import os
import re
import sys
import tarfile
import tempfile
import warnings
from pathlib import Path

os.environ |= {
    "NUMBA_BOUNDSCHECK": "1",
    "NUMBA_CACHE_DIR": os.path.join(tempfile.gettempdir(), "mmfeat-fuzz-kernels"),
}

import atheris
import builders as b
import numpy as np

with atheris.instrument_imports(include=["mmfeat"], exclude=["mmfeat.kernels"]):
    import mmfeat
    from mmfeat import streaming  # noqa: F401
    from mmfeat.kernels import jit

# Interpreted, the parsing loops are checked against their bounds by Python.
jit.Dual.__call__ = lambda self, work, *args: self.interpret(*args)


def seeds(*endings):
    return [case.data for case in b.CASES if case.name.lower().endswith(endings)]


def cut(*storage):
    features = dict(zip(("storage_type", "storage_path", "storage_key"), storage, strict=True))
    features |= {"num_frames": 12, "num_features": 4, "frame_shift": 0.01, "sampling_rate": 8000, "start": 0}
    line = {"id": "a", "start": 0.02, "duration": 0.05, "features": features, "type": "MonoCut"}
    return json.dumps(line, ensure_ascii=False).encode()


LILCOM = (b.DATA / "sample.llc").read_bytes()
TEXTS = [
    b"a [ 1 0.5 ] [ ]\nb \n",
    b"a rows=1 dim=3 [ 1 2 ] \n",
    b"a 1 2 ; 3 ;\n",
    b"a x y\nb T\n",
    b"a 1e-05\n",
]
TARGETS = {
    "ark": [*seeds(".ark", "final.mat"), b"e " + b.example_record(b.reals(2, 2), np.eye(2, dtype="f4"))],
    "text": seeds(".txt") + TEXTS,
    "scp": [b"b fm.ark:2[0:1,:]\nx cm1.ark:2[3:9,1:2]\ni ints.txt:2\nk final.mat\nmono wav.ark:5\n"],
    "numpy": seeds(".npy", ".npz"),
    "tensors": seeds(".ft", "many.mat", ".fec"),
    "htk-raw": seeds(".mfc", ".cmp"),
    "audio": [b.wave_record(b.reals(9, 2, dtype=dtype)) for dtype in ("u1", "i2", "i4")],
    "gzip": seeds(".gz"),
    "tar": [
        *seeds(".tar"),
        b.tar({"k" * 120 + ".wav": b.wave_record(b.reals(3, dtype="i2"))}, tarfile.GNU_FORMAT),
    ],
    "zip": seeds(".zip"),
    "lilcom": [LILCOM],
    "manifest": [
        cut("lilcom_chunky", "a.lca", f"0,{len(LILCOM)}"),
        cut("lilcom_files", ".", "a.lca"),
        cut("kaldiio", "fm.ark:2[0:6,:]", "b"),
        cut("mmfeat", "fm.ark", "á-2"),
    ],
    "script": [b'plain.mfc\nx.mfc="little.mfc"[1,3]\n'],
}


def with_checksums(data):
    """Random changes would hardly ever get past a tar header's checksum."""
    data = bytearray(data)
    for at in range(0, len(data) - 511, 512):
        if data.startswith(b"ustar", at + 257):
            data[at + 148 : at + 156] = b" " * 8
            data[at + 148 : at + 155] = b"%06o\0" % sum(data[at : at + 512])
    return bytes(data)


def exercise(data):
    # A mutated list may name only the files made here.
    if target in ("scp", "manifest", "script") and re.search(rb"[/\\]|\.\.", data):
        return
    data = with_checksums(data) if target == "tar" else data
    path = Path("input" + {"scp": ".scp", "manifest": ".jsonl", "lilcom": ".llc"}.get(target, ""))
    path.unlink(missing_ok=True)
    path.write_bytes(data)
    with contextlib.suppress(mmfeat.Error):
        store = mmfeat.open(
            path, salvage=len(data) % 2 == 0, duplicates="first", io=("auto", "mmap", "pread")[len(data) % 3]
        )
        for key, value in store.items():
            info = store.info(key)
            assert getattr(value, "shape", info.shape) == info.shape and isinstance(info.meta, dict)
            if isinstance(value, mmfeat.Example):
                [(member.indexes, member.features) for member in value.values()]
            elif isinstance(value, np.ndarray) and value.ndim:
                assert value[1:3].tobytes() == store[key, 1:3].tobytes()
                store.batch([key], frames=2)
        assert len(store.lengths) == len(store)
    if target in ("ark", "text", "gzip"):
        with contextlib.suppress(mmfeat.Error):
            list(mmfeat.stream(io.BytesIO(data)))


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    target, corpus = sys.argv[1], Path(sys.argv[2]).absolute()
    corpus.mkdir(parents=True, exist_ok=True)
    for number, seed in enumerate(TARGETS[target]):
        (corpus / f"seed-{number}").write_bytes(seed)
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        for case in b.PLAIN_CASES:
            case.write()
        Path("a.lca").write_bytes(LILCOM)
        atheris.Setup([sys.argv[0], str(corpus), f"-artifact_prefix={corpus}/", *sys.argv[3:]], exercise)
        atheris.Fuzz()
