"""Actors for worker processes. They leave marks in files, and wait at gates that the test opens."""

import asyncio
import os
import signal
import sys
import time
from pathlib import Path

from taskq_sa import actor


def mark(name, word):
    with (Path(os.environ["MARKS"]) / name).open("a") as file:
        file.write(f"{os.getpid()} {word}\n")


def is_open(gate):
    return (Path(os.environ["MARKS"]) / f"{gate}.gate").exists()


def wait_at(gate):
    while not is_open(gate):
        time.sleep(0.01)


@actor
async def noop(n: int = 0) -> None:
    pass


@actor
def add(a: int, b: int) -> int:
    return a + b


@actor
async def gated(name: str) -> int:
    mark(name, "start")
    while not is_open(name):
        await asyncio.sleep(0.01)
    mark(name, "end")
    return os.getpid()


@actor
def gated_thread(name: str) -> int:
    mark(name, "start")
    wait_at(name)
    mark(name, "end")
    return os.getpid()


@actor
async def blocks_the_loop(name: str, seconds: float) -> None:
    mark(name, "start")
    time.sleep(seconds)


@actor
async def marked(name: str, word: str) -> None:
    mark(name, word)


@actor(max_attempts=1)
def kills_its_worker() -> None:
    os.kill(os.getpid(), signal.SIGKILL)


@actor(max_attempts=1)
async def exits_in_a_task() -> None:
    async def leave():
        sys.exit(3)

    await asyncio.gather(leave())
