"""Requests to object stores and web servers. fsspec brings the connections and the credentials.

Its `cat_file` drops the response's headers, so it shows neither that an object was replaced nor that a server
ignored `Range`. For S3 and HTTP we therefore make the request ourselves, on fsspec's session.
"""

from __future__ import annotations

import datetime
import email.utils
import errno
import os
import re
import threading
import time
from collections.abc import Awaitable, Callable, Mapping
from typing import Any, NamedTuple, TypeVar

from ..errors import Error, FileError, MissingExtraError, MissingFileError, UsageError, option, require
from ..urls import is_web, origin_of, unescaped, without_user
from .overlap import MAX_THREADS
from .storage_options import StorageOptions

Result = TypeVar("Result")

PAUSES = (0.05, 0.2, 0.8, 2.0, 4.0)
"""The seconds before each new attempt at a request that failed in a way that may pass."""
SILENCE_SECONDS = 15
"""How long a server may send nothing."""
# No new attempt starts after this long.
_RETRY_SECONDS = 25
# One attempt may take this long, and longer by its size at this rate, which ends a server's endless trickle.
_ATTEMPT_SECONDS, _SLOWEST_BYTES_PER_SECOND = 60, 20_000
# From a server that ignores Range, so many unwanted bytes are read to get to the wanted ones.
_MAX_UNWANTED = 1 << 20
# A page of a listing is worth asking for in place of so many requests about single objects.
_OBJECTS_PER_PAGE = 2
_TAG_FIELDS = ("ETag", "etag", "generation", "blob_id", "sha")
_TIME_FIELDS = ("LastModified", "last_modified", "mtime", "updated", "created")
_FOLDER_PAGE = re.compile(rb"(?is)\s*<.{0,600}<title>\s*(?:index of|directory listing for) ")
_LINK = re.compile(r"""(?i)<a\s[^>]*?href=["']([^"']+)["'][^>]*>([^<]*)""")
_CONTENT_RANGE = re.compile(r"bytes (\d+)-(\d+)/(\d+)")


class Status(NamedTuple):
    """What a server says of an object."""

    size: int
    etag: str
    """Empty if there is none."""
    mtime_ns: int
    """0 if there is none."""


class Reply(NamedTuple):
    """Some bytes, and the status of the object that they came from."""

    data: bytes
    status: Status


def _status(size: int, etag: object, modified: object) -> Status:
    if isinstance(modified, datetime.datetime):
        modified = modified.timestamp()
    mtime_ns = int(modified * 1e9) if isinstance(modified, int | float) else 0
    return Status(size, str(etag or "").removeprefix("W/").strip('"'), mtime_ns)


def _status_of_response(size: int, headers: Mapping[str, str]) -> Status:
    date = email.utils.parsedate_tz(headers.get("last-modified"))
    return _status(size, headers.get("etag"), date and email.utils.mktime_tz(date))


async def _read_up_to(read: Callable[[int], Awaitable[bytes]], nbytes: int) -> bytes:
    pieces = []
    while nbytes > 0 and (piece := await read(nbytes)):
        pieces.append(piece)
        nbytes -= len(piece)
    return b"".join(pieces)


async def _reply(
    url: str, start: int, stop: int, headers: Mapping[str, str], read: Callable[[int], Awaitable[bytes]]
) -> Reply:
    """Read the response to a request for a range, which the server may or may not have honoured."""
    length = headers.get("content-length", "")
    if found := _CONTENT_RANGE.fullmatch(headers.get("content-range", "")):
        first, size = int(found[1]), int(found[3])
    elif length.isdecimal() and "content-range" not in headers:
        first, size = 0, int(length)
    else:
        raise FileError(f"{url}: the server does not give the file's size, so download the file")
    if not 0 <= start - first <= _MAX_UNWANTED:
        raise FileError(f"{url}: the server ignores Range, which random access needs, so download the file")
    nbytes = min(stop, size) - first
    data = await _read_up_to(read, nbytes)
    if len(data) < nbytes:
        raise ConnectionError(f"the response ended after {len(data)} of {nbytes} bytes")
    return Reply(data[start - first :], _status_of_response(size, headers))


def _http_status(error: BaseException) -> int | None:
    """aiohttp's errors have it, and so do the errors of botocore that cause those of s3fs."""
    response = getattr(error.__cause__ or error, "response", None)
    if isinstance(response, dict):
        return response.get("ResponseMetadata", {}).get("HTTPStatusCode")
    return getattr(error, "status", None)


def _may_pass(error: Exception) -> bool:
    if isinstance(status := _http_status(error), int) and status >= 400:
        return status >= 500 or status in (408, 429)
    # By name, since each library has classes of its own for a connection that failed or was cut.
    names = " ".join(kind.__name__ for kind in type(error).__mro__)
    return "SSL" not in names and bool(re.search("Connection|Timeout|Payload|Incomplete|HTTPClient", names))


class Client:
    """Any of fsspec's file systems. It asks for an object's status after each read of it."""

    def __init__(self, url: str, kind: type, settings: dict[str, Any], options: StorageOptions) -> None:
        self._options = options
        self._fs = kind(**settings | {"skip_instance_cache": True, "use_listings_cache": False})

    def get(self, url: str, start: int, stop: int) -> Reply:
        """Those bytes, or as many of them as the object has."""
        return self._attempt(url, lambda: self._get(url, start, stop))

    def children(self, folder: str) -> dict[str, bool]:
        """The names in a folder, and whether each is a folder itself. Empty if there is no such folder."""
        prefix = self._fs._strip_protocol(folder).rstrip("/") + "/"
        try:
            entries = self._attempt(folder, lambda: self._call("ls", prefix, detail=True), "list")
        except MissingFileError:
            return {}
        inside = (entry for entry in entries if entry["name"].startswith(prefix))
        found = {entry["name"][len(prefix) :].rstrip("/"): entry["type"] == "directory" for entry in inside}
        return {name: is_folder for name, is_folder in found.items() if name and "/" not in name}

    def statuses(self, urls: list[str]) -> dict[str, Status | None]:
        """What listing one folder tells of these objects in it, where that saves requests. None is for absent."""
        return {}

    def put(self, url: str, data: bytes) -> None:
        path = self._fs._strip_protocol(url)
        self._attempt(url, lambda: self._call("pipe_file", path, data, nbytes=len(data)), "write")

    def _get(self, url: str, start: int, stop: int) -> Reply:
        path = self._fs._strip_protocol(url)
        if not start and not (status := self._status_at(path)).size:
            return Reply(b"", status)
        data = self._call("cat_file", path, start=start, end=stop, nbytes=stop - start)
        status = self._status_at(path)
        if len(data) != max(0, min(stop, status.size) - start):
            raise ConnectionError(f"the response has {len(data)} bytes, not {stop - start}")
        return Reply(data, status)

    def _status_at(self, path: str) -> Status:
        info = self._call("info", path)
        if info["type"] == "directory":
            raise FileNotFoundError(path)
        etag, modified = (
            next(filter(None, map(info.get, names)), None) for names in (_TAG_FIELDS, _TIME_FIELDS)
        )
        return _status(info["size"], etag or (modified if isinstance(modified, str) else None), modified)

    def _call(self, method: str, *arguments: object, nbytes: int = 0, **keywords: object) -> Any:
        if not self._fs.async_impl:
            return getattr(self._fs, method)(*arguments, **keywords)
        return self._wait(lambda: getattr(self._fs, "_" + method)(*arguments, **keywords), nbytes)

    def _wait(self, request: Callable[[], Awaitable[Result]], nbytes: int = 0) -> Result:
        from fsspec.asyn import sync

        return sync(self._fs.loop, request, timeout=_ATTEMPT_SECONDS + nbytes / _SLOWEST_BYTES_PER_SECOND)

    def _attempt(self, url: str, request: Callable[[], Result], action: str = "read") -> Result:
        pauses, deadline = list(PAUSES), time.monotonic() + _RETRY_SECONDS
        while True:
            try:
                return request()
            except Error:
                raise
            except Exception as error:  # Each file system lets its own library's errors through.
                if not (pauses and _may_pass(error) and time.monotonic() < deadline):
                    failure = self._restated(url, error, action, attempts=1 + len(PAUSES) - len(pauses))
                    break
            time.sleep(pauses.pop(0))
        raise failure  # Out here it is not chained to the library's error, which may hold credentials.

    def _restated(self, url: str, error: Exception, action: str, attempts: int) -> FileError:
        status, name = _http_status(error), type(error).__name__
        text = getattr(error, "message", None) or getattr(error, "strerror", None) or str(error) or name
        cause = self._options.scrubbed(str(text)) + (f" (HTTP {status})" if status else "")
        if isinstance(error, FileNotFoundError) or status in (404, 410):
            missing = MissingFileError(f"{url}: cannot {action} it: {cause if status else 'no such object'}")
            missing.errno = errno.ENOENT
            return missing
        if is_refused := isinstance(error, PermissionError) or status in (401, 403) or "Credentials" in name:
            cause = f"access is refused: {cause}; check the credentials, or {option('storage_options')}"
        elif name == "TooManyRedirects":
            cause = "the server redirects it without end"
        elif "Timeout" in name:
            cause = "the server does not answer"
        if attempts > 1:
            cause += f", after {attempts} attempts"
        failure = FileError(f"{url}: cannot {action} it: {cause}")
        failure.errno = errno.EACCES if is_refused else errno.EIO
        return failure


class _WebClient(Client):
    """HTTP and HTTPS. A folder is a page of links."""

    def __init__(self, url: str, kind: type, settings: dict[str, Any], options: StorageOptions) -> None:
        timeout = require("aiohttp", "remote").ClientTimeout(
            sock_connect=SILENCE_SECONDS, sock_read=SILENCE_SECONDS
        )
        given = settings.get("client_kwargs", {})
        self._home = require("yarl", "remote").URL(url).origin()
        self._callers_headers = [*(settings.get("headers") or ()), *(given.get("headers") or ())]
        middlewares = [*(given.get("middlewares") or ()), self._keep_headers_at_home]
        settings["client_kwargs"] = {"timeout": timeout, **given, "middlewares": middlewares}
        super().__init__(url, kind, settings, options)

    async def _keep_headers_at_home(self, request: Any, send: Callable[[Any], Awaitable[Result]]) -> Result:
        """After a redirect to another host, aiohttp drops only Authorization. Any header may hold a key."""
        if request.url.origin() != self._home:
            for name in self._callers_headers:
                request.headers.popall(name, None)
        return await send(request)

    def _get(self, url: str, start: int, stop: int) -> Reply:
        import yarl

        async def request() -> Reply:
            session, settings = await self._fs.set_session(), self._fs.kwargs
            ours = {"Range": f"bytes={start}-{stop - 1}", "Accept-Encoding": "identity"}
            headers = {**settings.get("headers", {}), **ours}
            settings = settings | {"headers": headers, "auto_decompress": False}
            # A signature covers a URL's very spelling.
            address = yarl.URL(url, encoded=self._fs.encoded or "?" in url)
            async with session.get(address, **settings) as response:
                if response.status == 416:  # The object ends before the range starts.
                    return Reply(b"", _status_of_response(0, response.headers))
                response.raise_for_status()
                if response.status not in (200, 206):
                    raise FileError(
                        f"{url}: the server answers with HTTP {response.status}, and not with the file"
                    )
                return await _reply(url, start, stop, response.headers, response.content.read)

        return self._wait(request, stop - start)

    def get(self, url: str, start: int, stop: int) -> Reply:
        reply = super().get(url, start, stop)
        if not start and _FOLDER_PAGE.match(reply.data):
            raise MissingFileError(f"{url}: this is a folder, and not a file")
        return reply

    def children(self, folder: str) -> dict[str, bool]:
        import html
        from urllib.parse import urljoin

        try:
            page = self._attempt(folder, lambda: self._call("cat_file", folder), "list")
        except MissingFileError:
            return {}
        found, prefix = {}, unescaped(without_user(folder))
        for link, label in _LINK.findall(page.decode(errors="surrogateescape")):
            # Other links sort the page, or lead elsewhere.
            url = urljoin(without_user(folder), html.unescape(link).partition("#")[0])
            name = unescaped(url).removeprefix(prefix).removesuffix("/")
            if name not in ("", ".", "..") and "/" not in name and "?" not in url:
                found[name] = url.endswith("/") or label.endswith("/")
        return found

    def put(self, url: str, data: bytes) -> None:
        raise FileError(f"{url}: cannot write to a web server")


class _S3Client(Client):
    """S3, and the stores that speak its protocol."""

    def __init__(self, url: str, kind: type, settings: dict[str, Any], options: StorageOptions) -> None:
        # botocore and s3fs would each repeat a request five times, which makes minutes of a server that stalls.
        settings["config_kwargs"] = {
            "max_pool_connections": MAX_THREADS,
            "read_timeout": SILENCE_SECONDS,
            "retries": {"total_max_attempts": 1},
            **settings.get("config_kwargs", {}),
        }
        super().__init__(url, kind, settings, options)
        self._fs.retries = 1

    def _get(self, url: str, start: int, stop: int) -> Reply:
        bucket, key, version = self._fs.split_path(url)
        if not key:
            raise FileNotFoundError(url)
        target = {"Bucket": bucket, "Key": key} | ({"VersionId": version} if version else {})

        async def request() -> Reply:
            try:
                response = await self._fs._call_s3("get_object", Range=f"bytes={start}-{stop - 1}", **target)
            except OSError as error:
                if _http_status(error) != 416:
                    raise
                head = await self._fs._call_s3("head_object", **target)
                return Reply(b"", _status_of_response(head["ContentLength"], _headers(head)))
            try:
                return await _reply(url, start, stop, _headers(response), response["Body"].read)
            finally:
                response["Body"].close()

        return self._wait(request, stop - start)

    def statuses(self, urls: list[str]) -> dict[str, Status | None]:
        bucket, wanted = self._fs.split_path(urls[0])[0], {self._fs.split_path(url)[1]: url for url in urls}
        last, found = max(wanted), dict[str, Status | None]()
        query = {"Bucket": bucket, "Prefix": os.path.commonprefix(list(wanted)), "Delimiter": "/"}
        # The folder may hold millions of other objects, so the pages are counted.
        for _ in range(len(urls) // _OBJECTS_PER_PAGE):
            page = self._attempt(urls[0], lambda: self._call("call_s3", "list_objects_v2", **query), "list")
            entries = page.get("Contents", [])
            for entry in entries:
                if url := wanted.get(entry["Key"]):
                    seconds = int(entry["LastModified"].timestamp())  # A response's header has no fractions.
                    found[url] = _status(entry["Size"], entry.get("ETag"), seconds)
            if not page.get("IsTruncated"):
                return dict.fromkeys(urls) | found
            if entries and entries[-1]["Key"] >= last:
                break
            query["ContinuationToken"] = page["NextContinuationToken"]
        return found


def _headers(response: Mapping[str, Any]) -> Mapping[str, str]:
    return response["ResponseMetadata"]["HTTPHeaders"]


# A fork leaves the parent's clients here for good: closing one would take its sockets from the parent too.
_clients: dict[tuple[int, str, StorageOptions], Client] = {}
_locks: dict[int, threading.Lock] = {}


def client_of(url: str, options: StorageOptions) -> Client:
    """This process's client for the URL's host or bucket."""
    name = os.getpid(), origin_of(url), options
    if name not in _clients:
        with _locks.setdefault(os.getpid(), threading.Lock()):
            if name not in _clients:
                try:
                    _clients[name] = _connect(url, options)
                except RuntimeError as error:  # As when a thread outlives the main one.
                    raise FileError(f"{url}: cannot connect: {error}") from None
    return _clients[name]


def _connect(url: str, options: StorageOptions) -> Client:
    # Not by `url_to_fs`, for which a name with `::` in it goes on to a second URL.
    fsspec, scheme = require("fsspec", "remote"), url.partition(":")[0]
    try:
        kind = fsspec.get_filesystem_class(scheme)
    except ImportError as error:
        raise MissingExtraError(f"{url}: {error}; mmfeat's 'remote' extra brings S3 and HTTP") from None
    except ValueError:
        raise UsageError(f"{url}: fsspec knows no storage called {scheme!r}") from None
    client = _WebClient if is_web(url) else _S3Client if kind.__module__.startswith("s3fs.") else Client
    try:
        settings = options.for_scheme(scheme, fsspec.available_protocols())
        return client(url, kind, kind._get_kwargs_from_urls(url) | settings, options)
    except Exception as error:  # Some connect at once, and all judge their options in their own way.
        cause = options.scrubbed(str(error))
    raise FileError(f"{url}: cannot connect: {cause}; check {option('storage_options')}")
