"""What a pinned MVCC horizon does to one long-lived worker, as finished jobs pile up behind it.

Each round is enqueued in one transaction while the worker idles, so the producer takes nothing from the drain.
"""

import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import click

from benchmarks.contenders import ROOT, TASKQ, Contender
from benchmarks.drain import await_outcomes
from benchmarks.environments import python_with
from benchmarks.server import Server, connect, scalar, settle

VARIANTS = (
    replace(TASKQ, name="claim cursor, as shipped", program="taskq_probed"),
    replace(TASKQ, name="cursor switched off", program="taskq_cursorless"),
)
_PROGRESS = (
    "{name}: {finished:>9,} jobs  claim p50 {claim_p50_ms:6.1f} ms  p99 {claim_p99_ms:6.1f} ms"
    "  {claim_buffers:>6,.0f} buffers  {jobs_per_second:>7,.0f} jobs/s"
)


def measure(server: Server, jobs: int, rounds: int, concurrency: int) -> dict[str, Any]:
    # One after the other, since an idle worker without its cursor would go on polling, at the other's cost.
    series = {each.name: _series(server, each, jobs // rounds, rounds, concurrency) for each in VARIANTS}
    return {"jobs": jobs, "concurrency": concurrency, "series": series}


def draw(results: Path, chart: Path) -> None:
    python = python_with("charts", ["matplotlib>=3.9"])
    command = [python, "-m", "benchmarks.programs.horizon_chart", results.resolve(), chart.resolve()]
    subprocess.run(command, cwd=ROOT, check=True)
    click.echo(f"Wrote {chart}")


def _series(server: Server, contender: Contender, size: int, rounds: int, concurrency: int) -> list[dict[str, Any]]:
    points = []
    with server.fresh_database() as url, connect(url) as conn:
        contender.call("install", url)
        settle(conn)
        with _pin(url), contender.start("work", url, jobs=size, concurrency=concurrency) as worker:
            for done in range(1, rounds + 1):
                contender.call("enqueue", url, jobs=size)
                points.append({"finished": done * size, **worker.receive()})
                click.echo(_PROGRESS.format(name=contender.name, **points[-1]), err=True)
            await_outcomes(conn, contender)
        contender.verify(scalar(conn, contender.succeeded), size * rounds)
    return points


@contextmanager
def _pin(url: str) -> Iterator[None]:
    """An idle REPEATABLE READ transaction, as a forgotten report or a long pg_dump leaves."""
    with connect(url) as conn:
        conn.execute("SET idle_in_transaction_session_timeout = 0")
        conn.execute("BEGIN ISOLATION LEVEL REPEATABLE READ")
        conn.execute("SELECT 1")
        yield
        conn.execute("COMMIT")  # Raises if the server ended the transaction early.
