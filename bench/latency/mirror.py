"""`python -m bench.latency.mirror FOLDER MOUNTPOINT SECONDS` serves a folder read-only, with a delay a request.

As on NFS, requests overlap, attributes are cached for 3 seconds, pages are kept, and each open is a round trip.
It prints a line once it is mounted, and unmounts when its standard input ends.

A real server runs on another machine, so this one should take as little of the reader's cores as it can. That is
why it speaks the kernel's protocol (``linux/fuse.h``) on one thread. libfuse needs a Python thread for each request.
"""

from __future__ import annotations

import collections
import contextlib
import errno
import os
import select
import socket
import struct
import subprocess
import sys
import time

_LOOKUP, _GETATTR, _OPEN, _READ, _RELEASE = 1, 3, 14, 15, 18
_INIT, _OPENDIR, _READDIR, _RELEASEDIR = 26, 27, 28, 29
_DELAYED = (_LOOKUP, _GETATTR, _OPEN, _READ, _READDIR)
_UNANSWERED = (2, 36, 42)  # FORGET, INTERRUPT and BATCH_FORGET.

_REQUEST = struct.Struct("<4xIQQ16x")
"""The operation, the request's number and the file's."""
_REPLY = struct.Struct("<IiQ")
"""The size, the error and the request's number."""
_RANGE = struct.Struct("<QQI")
"""A handle, an offset and a size."""

_ASYNC_READ, _PARALLEL_LOOKUPS, _LARGE_REQUESTS = 1, 1 << 18, 1 << 22
_KEEP_CACHE = 2
_IN_FLIGHT = 128
_ATTRIBUTE_SECONDS = 3
_LARGEST_REQUEST = 1 << 20


def _attributes(status: os.stat_result) -> bytes:
    times = (status.st_atime_ns, status.st_mtime_ns, status.st_ctime_ns)
    seconds, nanoseconds = zip(*(divmod(each, 10**9) for each in times), strict=True)
    sizes = status.st_ino, status.st_size, status.st_blocks
    access = status.st_mode, status.st_nlink, status.st_uid, status.st_gid
    return struct.pack("<6Q7I12x", *sizes, *seconds, *nanoseconds, *access)


class Mirror:
    """Answers the kernel's requests. A symbolic link appears as the file that it names."""

    def __init__(self, folder: str) -> None:
        self._paths, self._numbers = {1: os.fsencode(folder)}, dict[bytes, int]()
        self._buffer = memoryview(bytearray(_LARGEST_REQUEST))

    def answer(self, operation: int, file: int, body: bytes) -> bytes | memoryview:
        if operation == _READ:
            descriptor, offset, size = _RANGE.unpack_from(body)
            return self._buffer[: os.preadv(descriptor, [self._buffer[:size]], offset)]
        if operation == _LOOKUP:
            return self._look_up(os.path.join(self._paths[file], body.rstrip(b"\0")))
        if operation == _GETATTR:
            return struct.pack("<Q8x", _ATTRIBUTE_SECONDS) + _attributes(os.stat(self._paths[file]))
        if operation in (_OPEN, _OPENDIR):
            return struct.pack("<QI4x", os.open(self._paths[file], os.O_RDONLY), _KEEP_CACHE)
        if operation in (_RELEASE, _RELEASEDIR):
            os.close(_RANGE.unpack_from(body)[0])
            return b""
        if operation == _READDIR:
            return self._list(self._paths[file], *_RANGE.unpack_from(body)[1:])
        if operation == _INIT:
            (read_ahead,) = struct.unpack_from("<8xI", body)
            features = _ASYNC_READ | _PARALLEL_LOOKUPS | _LARGE_REQUESTS
            limits = _IN_FLIGHT, _IN_FLIGHT, 4096, 1, _LARGEST_REQUEST // 4096
            return struct.pack("<4I2H2IH34x", 7, 31, read_ahead, features, *limits)
        raise OSError(errno.ENOSYS, "not served")

    def _look_up(self, path: bytes) -> bytes:
        try:
            attributes = _attributes(os.stat(path))
            number = self._numbers.setdefault(path, len(self._paths) + 1)
            self._paths[number] = path
        except FileNotFoundError:  # With the number 0, the kernel remembers that there is no such file.
            attributes, number = bytes(88), 0
        return struct.pack("<Q8x2Q8x", number, _ATTRIBUTE_SECONDS, _ATTRIBUTE_SECONDS) + attributes

    def _list(self, folder: bytes, skipped: int, size: int) -> bytes:
        listing = b""
        for count, name in enumerate(sorted(os.listdir(folder))[skipped:], skipped + 1):
            entry = struct.pack("<2QI4x", count, count, len(name)) + name + bytes(-len(name) % 8)
            if len(listing) + len(entry) > size:
                break
            listing += entry
        return listing


def _mount(mountpoint: str) -> int:
    """The descriptor that the kernel's requests come from."""
    ours, theirs = socket.socketpair()
    environment = os.environ | {"_FUSE_COMMFD": str(theirs.fileno())}
    subprocess.run(
        ["fusermount3", "-o", "ro", mountpoint], env=environment, pass_fds=[theirs.fileno()], check=True
    )
    return socket.recv_fds(ours, 1, 1)[1][0]


def _reply(device: int, mirror: Mirror, request: bytes) -> None:
    operation, number, file = _REQUEST.unpack_from(request)
    try:
        answer, error = mirror.answer(operation, file, request[_REQUEST.size :]), 0
    except OSError as failure:
        answer, error = b"", -(failure.errno or errno.EIO)
    with contextlib.suppress(FileNotFoundError):  # The reader has gone.
        os.writev(device, [_REPLY.pack(_REPLY.size + len(answer), error, number), answer])


def serve(device: int, mirror: Mirror, delay: float) -> None:
    """Until standard input ends."""
    waiting: collections.deque[tuple[float, bytes]] = collections.deque()
    os.set_blocking(device, False)
    while True:
        timeout = max(0, waiting[0][0] - time.monotonic()) if waiting else None
        if sys.stdin in select.select([device, sys.stdin], [], [], timeout)[0]:
            return
        with contextlib.suppress(BlockingIOError):
            while request := os.read(device, 1 << 14):
                operation = _REQUEST.unpack_from(request)[0]
                if operation in _DELAYED:
                    waiting.append((time.monotonic() + delay, request))
                elif operation not in _UNANSWERED:
                    _reply(device, mirror, request)
        # One at a time, so that a new request's delay starts when it comes.
        if waiting and waiting[0][0] <= time.monotonic():
            _reply(device, mirror, waiting.popleft()[1])


if __name__ == "__main__":
    folder, mountpoint, seconds = sys.argv[1:]
    device = _mount(mountpoint)
    print("mounted", flush=True)
    try:
        serve(device, Mirror(folder), float(seconds))
    finally:
        os.close(device)
        subprocess.run(["fusermount3", "-u", "-z", mountpoint])
