"""How a queue's program talks to the benchmark: a command as arguments, and lines of JSON back.

Each program has `describe()`, `install()`, `enqueue(jobs)` and `work(jobs, concurrency)`. The last reports when
it has run that many jobs, and works until it is killed. Only the standard library may be imported here.
"""

import json
import os
import sys
import time
from collections.abc import Callable
from importlib import metadata
from typing import Any

URL_VARIABLE = "BENCHMARK_URL"  # Not an argument, which would show its password to every user.


class Countdown:
    """Start it just before the worker starts, and tick it in each job."""

    def __init__(self, jobs: int) -> None:
        self._left = jobs

    def start(self) -> None:
        self._started = time.monotonic()  # One clock for all the processes of a machine.

    def tick(self) -> None:
        self._left -= 1
        if not self._left:
            send({"started": self._started})


def serve(*commands: Callable[..., dict[str, Any] | None]) -> None:
    name, arguments = sys.argv[1:]
    command = next(command for command in commands if command.__name__ == name)
    send(command(**json.loads(arguments)) or {})


def send(message: dict[str, Any]) -> None:
    print(json.dumps(message), flush=True)


def url() -> str:
    return os.environ[URL_VARIABLE]


def versions(*packages: str) -> dict[str, str | None]:
    return {name: next((found.version for found in metadata.distributions(name=name)), None) for name in packages}
