"""Starting and stopping the servers."""

from __future__ import annotations

import contextlib
import os
import socket
import subprocess
import sys
import time
import urllib.request
from collections.abc import Iterator
from pathlib import Path

from ..folders import REPOSITORY

_KEY, _SECRET = "dummykey", "dummysecret"
_START_SECONDS = 60


@contextlib.contextmanager
def _server(module: str, *arguments: object) -> Iterator[str]:
    """Run a module of this package, and give the line that it prints when it is ready."""
    command = [sys.executable, "-m", f"{__package__}.{module}", *map(str, arguments)]
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, cwd=REPOSITORY, text=True
    ) as server:
        if not (ready := server.stdout.readline().strip()):
            raise RuntimeError(f"the {module} did not start; bench/README.md says what it needs")
        yield ready


@contextlib.contextmanager
def mounted(folder: Path, mountpoint: Path, delay: float) -> Iterator[None]:
    """A new mount has nothing cached."""
    mountpoint.mkdir(exist_ok=True)
    with _server("mirror", folder, mountpoint, delay):
        yield


@contextlib.contextmanager
def delayed(port: int, delay: float) -> Iterator[int]:
    """Give a loopback port that leads to `port`, with a delay on each request."""
    with _server("relay", port, delay) as listening:
        yield int(listening)


def storage_options(port: int) -> dict[str, object]:
    endpoint = f"http://127.0.0.1:{port}"
    return {
        "key": _KEY,
        "secret": _SECRET,
        "endpoint_url": endpoint,
        "client_kwargs": {"region_name": "us-east-1"},
    }


def _keep_clients_local() -> None:
    """Leave this process's S3 clients no credentials to look for, and no other host to ask."""
    for name in list(os.environ):
        if name.startswith(("AWS_", "FSSPEC_", "MINIO_")) or name.lower().endswith("_proxy"):
            del os.environ[name]
    os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
    for name in "AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE", "BOTO_CONFIG", "FSSPEC_CONFIG_DIR":
        os.environ[name] = os.devnull


def _wait_until_ready(server: subprocess.Popen[bytes], port: int) -> None:
    deadline = time.monotonic() + _START_SECONDS
    while server.poll() is None and time.monotonic() < deadline:
        with (
            contextlib.suppress(OSError),
            urllib.request.urlopen(f"http://127.0.0.1:{port}/minio/health/cluster", timeout=5),
        ):
            return
        time.sleep(0.1)
    raise RuntimeError("MinIO did not start")


@contextlib.contextmanager
def minio(folder: Path) -> Iterator[int]:
    """Give the loopback port of a MinIO that keeps its objects in `folder`."""
    _keep_clients_local()
    with socket.create_server(("127.0.0.1", 0)) as unused:
        port = unused.getsockname()[1]
    settings = {"MINIO_ROOT_USER": _KEY, "MINIO_ROOT_PASSWORD": _SECRET}
    settings |= dict.fromkeys(("MINIO_UPDATE", "MINIO_BROWSER", "MINIO_CALLHOME_ENABLE"), "off")
    command = [
        "minio",
        "server",
        "--quiet",
        "--certs-dir",
        f"{folder}-certs",
        "--address",
        f"127.0.0.1:{port}",
        str(folder),
    ]
    with subprocess.Popen(command, env=os.environ | settings, stdout=subprocess.DEVNULL) as server:
        try:
            _wait_until_ready(server, port)
            yield port
        finally:
            server.kill()
