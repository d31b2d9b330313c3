"""`python -m bench.latency.mirror FOLDER MOUNTPOINT SECONDS` serves a folder read-only, with a delay a request.

As on NFS, requests overlap, attributes are cached for 3 seconds, pages are kept, and each open is a round trip.
It prints a line once it is mounted, and unmounts when its standard input ends.
"""

from __future__ import annotations

import os
import subprocess
import sys
import threading
import time

# Version 2 of libfuse cannot be told to serve so many requests at once.
os.environ["FUSE_LIBRARY_NAME"] = "fuse3"

import mfusepy

_IN_FLIGHT = 128
_ATTRIBUTE_SECONDS = 3
_AUTO_INVALIDATE_DATA = 1 << 12
# Without this the kernel looks up one name of a folder at a time, which NFS does not. libfuse 3.14 ignores it.
_PARALLEL_LOOKUPS = 1 << 18


class Mirror(mfusepy.Operations):
    """libfuse calls these from a thread for each request. A symbolic link appears as the file that it names."""

    use_ns = True

    def __init__(self, folder: str, delay: float) -> None:
        self._folder, self._delay = folder, delay

    def init_with_config(self, connection: mfusepy.fuse_conn_info, config: mfusepy.fuse_config) -> None:
        connection.max_background = connection.congestion_threshold = _IN_FLIGHT
        connection.want = connection.want & ~_AUTO_INVALIDATE_DATA | connection.capable & _PARALLEL_LOOKUPS
        config.use_ino = config.kernel_cache = 1
        config.attr_timeout = config.entry_timeout = config.negative_timeout = _ATTRIBUTE_SECONDS
        print("mounted", flush=True)

    def getattr(self, path: str, descriptor: int | None = None) -> dict[str, int]:
        time.sleep(self._delay)
        status = os.stat(self._folder + path)
        kept = {
            name: getattr(status, name)
            for name in ("st_mode", "st_ino", "st_nlink", "st_size", "st_uid", "st_gid")
        }
        return kept | {"st_mtime": status.st_mtime_ns, "st_ctime": status.st_ctime_ns}

    def readdir(self, path: str, descriptor: int) -> list[str]:
        time.sleep(self._delay)
        return [".", "..", *os.listdir(self._folder + path)]

    def open(self, path: str, flags: int) -> int:
        time.sleep(self._delay)
        return os.open(self._folder + path, os.O_RDONLY)

    def read(self, path: str, size: int, offset: int, descriptor: int) -> bytes:
        time.sleep(self._delay)
        return os.pread(descriptor, size, offset)

    def release(self, path: str, descriptor: int) -> None:
        os.close(descriptor)


def _end_with_input(mountpoint: str) -> None:
    sys.stdin.read()
    subprocess.run(["fusermount3", "-u", "-z", mountpoint])
    os._exit(0)


if __name__ == "__main__":
    folder, mountpoint, seconds = sys.argv[1:]
    threading.Thread(target=_end_with_input, args=[mountpoint], daemon=True).start()
    mfusepy.FUSE(
        Mirror(folder, float(seconds)),
        mountpoint,
        foreground=True,
        ro=True,
        max_threads=_IN_FLIGHT,
        max_idle_threads=_IN_FLIGHT,
    )
