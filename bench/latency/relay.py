"""`python -m bench.latency.relay PORT SECONDS` relays to a loopback port, and holds what clients send that long.

It prints the port that it listens on, and ends when its standard input does.
"""

from __future__ import annotations

import asyncio
import contextlib
import functools
import sys

_LOOPBACK = "127.0.0.1"
_PIECE = 1 << 20


async def _forward(source: asyncio.StreamReader, sink: asyncio.StreamWriter, delay: float) -> None:
    """The clients wait for each answer before they send more, so holding a piece does not hold up the next."""
    with contextlib.suppress(OSError), contextlib.closing(sink):
        while piece := await source.read(_PIECE):
            if delay:
                await asyncio.sleep(delay)
            sink.write(piece)
            await sink.drain()


async def _connect(
    port: int, delay: float, requests: asyncio.StreamReader, client: asyncio.StreamWriter
) -> None:
    answers, server = await asyncio.open_connection(_LOOPBACK, port, limit=_PIECE)
    with contextlib.suppress(asyncio.CancelledError):
        await asyncio.gather(_forward(requests, server, delay), _forward(answers, client, 0))


async def _serve(port: int, delay: float) -> None:
    listener = await asyncio.start_server(functools.partial(_connect, port, delay), _LOOPBACK, 0, backlog=512)
    print(listener.sockets[0].getsockname()[1], flush=True)
    await asyncio.to_thread(sys.stdin.read)


if __name__ == "__main__":
    asyncio.run(_serve(int(sys.argv[1]), float(sys.argv[2])))
