"""The queues that are measured, and how to start their programs. A new one is an entry here and a program."""

import json
import os
import signal
import subprocess
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import click

from benchmarks.environments import python_with
from benchmarks.programs.protocol import URL_VARIABLE

ROOT = Path(__file__).resolve().parent.parent
_PATIENCE = 600.0


class Process:
    """A running program."""

    def __init__(self, name: str, popen: subprocess.Popen[str]) -> None:
        self._name, self._popen = name, popen

    @contextmanager
    def frozen(self) -> Iterator[None]:
        self._popen.send_signal(signal.SIGSTOP)
        try:
            yield
        finally:
            self._popen.send_signal(signal.SIGCONT)

    def receive(self) -> dict[str, Any]:
        assert self._popen.stdout
        watchdog = threading.Timer(_PATIENCE, self._popen.kill)
        watchdog.start()
        try:
            line = self._popen.stdout.readline()
        finally:
            watchdog.cancel()
        if not line:
            raise click.ClickException(f"{self._name} failed, or was silent for {_PATIENCE:g} s")
        return json.loads(line)


@dataclass(frozen=True)
class Contender:
    name: str
    program: str  # A module of `benchmarks.programs`.
    unfinished: str  # SQL: whether any job still lacks an outcome, once all have run. It is polled, so keep it cheap.
    succeeded: str  # SQL: how many jobs succeeded.
    requirements: tuple[str, ...] = ()  # With none, it runs in the benchmark's own environment.

    def call(self, command: str, url: str = "", **arguments: object) -> dict[str, Any]:
        with self.start(command, url, **arguments) as process:
            return process.receive()

    @contextmanager
    def start(self, command: str, url: str, **arguments: object) -> Iterator[Process]:
        python = python_with(self.program, self.requirements)
        argv = [python, "-m", f"benchmarks.programs.{self.program}", command, json.dumps(arguments)]
        # Settings in the caller's shell must not tune either side.
        env = {name: value for name, value in os.environ.items() if not name.startswith(("TASKQ_", "PGQUEUER_"))}
        with subprocess.Popen(
            argv, cwd=ROOT, env=env | {URL_VARIABLE: url}, stdout=subprocess.PIPE, text=True
        ) as popen:
            try:
                yield Process(self.name, popen)
            finally:
                popen.kill()  # No shutdown is measured, and none may write outcomes that a run left out.

    def verify(self, succeeded: int, jobs: int) -> None:
        if succeeded != jobs:
            raise click.ClickException(f"{self.name} recorded {succeeded:,} successes for {jobs:,} jobs")


TASKQ = Contender(
    name="taskq_sa",
    program="taskq",
    unfinished="SELECT EXISTS (SELECT FROM taskq.jobs WHERE status = 'running')",
    succeeded="SELECT count(*) FROM taskq.jobs WHERE status = 'succeeded' AND attempt = 1",
)
PGQUEUER = Contender(
    name="PgQueuer",
    program="pgq",
    unfinished="SELECT EXISTS (SELECT FROM pgqueuer)",
    succeeded="SELECT count(DISTINCT job_id) FROM pgqueuer_log WHERE status = 'successful'",
    requirements=("pgqueuer==1.6.0", "asyncpg==0.32.0", "uvloop==0.24.0"),
)
OBSERVED = replace(TASKQ, name="observed", program="taskq_observed")
CONTENDERS = (TASKQ, PGQUEUER)
