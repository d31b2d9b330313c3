"""Makes partials-0.1.0.tar.gz in the working folder, which should be empty. Run it with mmfeat 0.1.0."""

import contextlib
import os
import resource
import tarfile

import numpy as np

import mmfeat

VALUES = {f"k{i}": np.full((2, 3), i + 0.5, "f4") for i in range(3)}


def started(path, values=VALUES, **options):
    out = mmfeat.Writer(path, **options)
    for key, value in values.items():
        out[key] = value
    return out


if not os.fork():
    writers = started("killed.ark"), started("killed.npz"), started("killed/", format="npy")
    os.kill(os.getpid(), 9)
os.wait()

# A writer that was opened by mistake set the first run aside.
started("mistake.ark").abort()
if not os.fork():
    out = mmfeat.Writer("mistake.ark")
    os.kill(os.getpid(), 9)
os.wait()

# The disk filled while a resumed run copied the finished archive.
started("full.ark", VALUES | {"k1": np.zeros(5 << 20, "f4")}).close()
resource.setrlimit(resource.RLIMIT_FSIZE, (17 << 20, 17 << 20))
with contextlib.suppress(mmfeat.Error):
    mmfeat.Writer("full.ark", resume=True)

names = sorted(name for name in os.listdir() if not name.endswith(".mmidx"))
with tarfile.open("partials-0.1.0.tar.gz", "w:gz") as bundle:
    for name in names:
        bundle.add(name)
