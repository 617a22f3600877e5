"""How a queue's program talks to the benchmark: a command as arguments, and lines of JSON back.

| Command | Does |
|---|---|
| `describe()`, `install()` | Names its versions and settings; creates its tables |
| `enqueue(jobs, calls=1)` | Makes that many bulk calls, of `jobs` jobs each |
| `enqueue_async(calls)`, `enqueue_sync(calls)` | Enqueues one job a call, each in its own commit |
| `work(jobs, concurrency)` | Reports when it has run that many jobs, and works until it is killed |

A job has no arguments and does nothing. With `threads`, it is a plain function that runs in a thread.
Only the standard library may be imported here.
"""

import asyncio
import itertools
import json
import math
import os
import sys
import time
from collections.abc import Awaitable, Callable, Iterator
from importlib import metadata
from typing import Any

URL_VARIABLE = "BENCHMARK_URL"  # Not an argument, which would show its password to every user.

# Back to back, a number of them or for {"seconds": ...} after the first; or one at each of a list of monotonic times.
Calls = int | dict[str, float] | list[float]


class Countdown:
    """Start it just before the worker starts, and tick it in each job. If `timed`, it reports when each began."""

    def __init__(self, jobs: int, timed: bool = False) -> None:
        self._jobs, self._timed = jobs, timed
        self._count = itertools.count(1)  # Threads can share it.
        self._times: list[float] = []

    def start(self) -> None:
        self._started = time.monotonic()  # One clock for all the processes of a machine.

    def tick(self) -> None:
        if self._timed:
            self._times.append(time.monotonic())
        if next(self._count) == self._jobs:
            send({"started": self._started, "times": self._times})


def repeat(call: Callable[[], object], calls: Calls) -> dict[str, Any]:
    """When each call began, and when the last one ended."""
    times = []
    for moment in _moments(calls):
        if moment:
            time.sleep(max(moment - time.monotonic(), 0))
        times.append(time.monotonic())
        call()
    return {"times": times, "ended": time.monotonic()}


async def repeat_async(call: Callable[[], Awaitable[object]], calls: Calls) -> dict[str, Any]:
    times = []
    for moment in _moments(calls):
        if moment:
            await asyncio.sleep(moment - time.monotonic())
        times.append(time.monotonic())
        await call()
    return {"times": times, "ended": time.monotonic()}


def _moments(calls: Calls) -> Iterator[float | None]:
    if isinstance(calls, int):
        yield from itertools.repeat(None, calls)
    elif isinstance(calls, list):
        yield from calls
    else:
        yield None
        end = time.monotonic() + calls["seconds"]
        while time.monotonic() < end:
            yield None


def serve(*commands: Callable[..., dict[str, Any] | None]) -> None:
    name, arguments = sys.argv[1:]
    command = next(command for command in commands if command.__name__ == name)
    send(command(**json.loads(arguments)) or {})


def send(message: dict[str, Any]) -> None:
    print(json.dumps(message), flush=True)


def url() -> str:
    return os.environ[URL_VARIABLE]


def percentile(values: list[float], percent: int) -> float:
    return sorted(values)[math.ceil(len(values) * percent / 100) - 1]


def versions(*packages: str) -> dict[str, str | None]:
    return {name: next((found.version for found in metadata.distributions(name=name)), None) for name in packages}
