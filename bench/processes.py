"""Running programs, and Python in a process of its own."""

from __future__ import annotations

import json
import os
import subprocess
import sys

from .folders import REPOSITORY

# An installed package has its bytecode cached.
_UNSET = "PYTHONDONTWRITEBYTECODE"
_MEASURED = """
import json, time, numpy
{imports}
def kilobytes(name):
    return int(open("/proc/self/status").read().split(name + ":")[1].split()[0])
numpy.ones(30 << 20, numpy.uint8)
open("/proc/self/clear_refs", "w", 1).write("5\\n")
private, resident, began = kilobytes("RssAnon"), kilobytes("VmRSS"), time.perf_counter()
{statements}
seconds = time.perf_counter() - began
print(json.dumps(dict(
    seconds=seconds,
    private_bytes=1024 * (kilobytes("RssAnon") - private),
    peak_bytes=1024 * (kilobytes("VmHWM") - resident),
    value=numpy.asarray(value).tolist(),
)))
"""


def run(*command: str, input: bytes | None = None) -> bytes:
    environment = {name: value for name, value in os.environ.items() if name != _UNSET}
    done = subprocess.run(command, input=input, capture_output=True, cwd=REPOSITORY, env=environment)
    if done.returncode:
        raise RuntimeError(f"{command[0]} failed: {done.stderr.decode(errors='replace')[-2000:]}")
    return done.stdout


def python(*arguments: str) -> bytes:
    return run(sys.executable, *arguments)


class FirstCall:
    """What some statements cost a new process that has made only the given imports. They set `value`."""

    def __init__(self, imports: str, statements: str) -> None:
        measured = json.loads(python("-c", _MEASURED.format(imports=imports, statements=statements)))
        self.seconds: float = measured["seconds"]
        self.private_bytes: int = measured["private_bytes"]
        self.peak_bytes: int = measured["peak_bytes"]
        self.value: object = measured["value"]
