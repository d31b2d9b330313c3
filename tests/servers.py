"""Servers on loopback for the tests: MinIO, a web server, and a relay that counts requests and causes faults."""

import asyncio
import contextlib
import http.client
import http.server
import os
import socket
import subprocess
import sys
import threading
import time
from typing import NamedTuple

KEY, SECRET = "dummykey", "dummysecret"


class Request(NamedTuple):
    """What the relay saw."""

    method: str
    path: str
    nbytes: int
    headers: http.client.HTTPMessage


@contextlib.contextmanager
def reserved_port():
    """A port for another process to listen on. Linux gives it to nobody who asks for a free one meanwhile."""
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        port = holder.getsockname()[1]
        if sys.platform != "linux":  # Elsewhere the server could not bind it too.
            holder.close()
        yield port


@contextlib.contextmanager
def minio(folder, port):
    settings = {"MINIO_ROOT_USER": KEY, "MINIO_ROOT_PASSWORD": SECRET, "HOME": str(folder)}
    settings |= dict.fromkeys(["MINIO_UPDATE", "MINIO_BROWSER", "MINIO_CALLHOME_ENABLE"], "off")
    command = ["minio", "server", "--quiet", "--address", f"127.0.0.1:{port}", str(folder / "data")]
    process = subprocess.Popen(
        command, env=settings | {"PATH": os.environ["PATH"]}, stdout=subprocess.DEVNULL
    )
    try:
        for _ in range(600):
            with contextlib.suppress(OSError), contextlib.closing(_connect(port)) as connection:
                connection.request("GET", "/minio/health/cluster")
                if connection.getresponse().status == 200:
                    break
            time.sleep(0.1)
        else:
            raise RuntimeError("MinIO did not start")
        yield
    finally:
        process.kill()
        process.wait()


def _connect(port):
    return http.client.HTTPConnection("127.0.0.1", port, timeout=60)


@contextlib.contextmanager
def web_server(folder):
    """aiohttp's server of files, which has ranges, ETags and pages of links. Gives the port."""
    from aiohttp import web

    application = web.Application()
    application.router.add_static("/", folder, show_index=True)
    runner, loop = web.AppRunner(application, shutdown_timeout=0.1), asyncio.new_event_loop()
    loop.run_until_complete(runner.setup())
    loop.run_until_complete(web.TCPSite(runner, "127.0.0.1", 0).start())
    thread = threading.Thread(target=loop.run_forever, daemon=True)
    thread.start()
    try:
        yield runner.addresses[0][1]
    finally:
        asyncio.run_coroutine_threadsafe(runner.cleanup(), loop).result()
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        loop.close()


class _Relaying(http.server.BaseHTTPRequestHandler):
    """One connection to the relay."""

    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def relay(self):
        relay = self.server
        fault = 403 if relay.refused and self.path.endswith(relay.refused) else next(relay.faults, None)
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if fault == "stall":
            relay.stopping.wait()
            self.close_connection = True
            return
        if isinstance(fault, threading.Barrier | threading.Event):
            fault.wait(30)
        if isinstance(fault, str) and fault.startswith("http:"):
            status, headers, data = 302, [("Location", fault)], b""
        elif isinstance(fault, int) or (relay.is_read_only and self.command == "PUT"):
            status, headers, data = fault or 403, [], b""
        else:
            dropped = ("expect", "range" if fault == "no range" else "")
            asked = {name: value for name, value in self.headers.items() if name.lower() not in dropped}
            with contextlib.closing(_connect(relay.upstream)) as connection:
                connection.request(self.command, self.path, body, asked)
                response = connection.getresponse()
                status, headers, data = response.status, response.getheaders(), response.read()
        relay.requests.append(Request(self.command, self.path, len(data), self.headers))
        self.send_response_only(status)
        for name, value in headers:
            if name.lower() not in (
                "content-length",
                "transfer-encoding",
                "connection",
                *relay.hidden_headers,
            ):
                self.send_header(name, value)
        length = dict(headers).get("Content-Length", 0) if self.command == "HEAD" else len(data)
        self.send_header("Content-Length", length)
        self.end_headers()
        self.wfile.write(data[: len(data) // 2] if fault == "cut" else data)
        self.close_connection = fault == "cut"

    do_GET = do_HEAD = do_PUT = relay


class Relay(http.server.ThreadingHTTPServer):
    """Each request takes the next of `faults`: a status, a URL, "cut", "stall", "no range", or an event."""

    request_queue_size = 256

    def __init__(self, upstream):
        super().__init__(("127.0.0.1", 0), _Relaying)
        self.upstream, self.url = upstream, f"http://127.0.0.1:{self.server_port}"
        self.requests, self.faults, self.hidden_headers, self.is_read_only = [], iter(()), (), False
        self.stopping, self.refused = threading.Event(), None
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def handle_error(self, request, address):
        """Clients hang up in many of the tests."""

    def __exit__(self, *_):
        self.stopping.set()
        self.shutdown()
        self.server_close()

    @contextlib.contextmanager
    def counting(self):
        """Gives a list that has the block's requests once it has ended."""
        before, made = len(self.requests), []
        yield made
        made += self.requests[before:]
