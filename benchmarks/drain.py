"""How fast one worker process empties a queue of no-op async jobs.

The clock runs from the worker's start, after its imports and before it connects, until another connection sees
the last outcome. That connection polls only once the last job has run, so it takes nothing from the drain.
"""

import statistics
import time
from collections.abc import Sequence
from typing import Any

import click

from benchmarks.contenders import Contender
from benchmarks.server import Connection, Server, connect, scalar, settle

_POLL, _OUTCOME_PATIENCE = 0.001, 60.0


def measure(server: Server, contenders: Sequence[Contender], jobs: int, concurrency: int, runs: int) -> dict[str, Any]:
    """Ratios are each of our rates over each peer's."""
    rates: dict[str, list[float]] = {contender.name: [] for contender in contenders}
    for run in range(runs):
        first = run % len(contenders)  # Take turns, in case going first or last matters.
        for contender in [*contenders[first:], *contenders[:first]]:
            rate = jobs / _seconds_to_drain(server, contender, jobs, concurrency)
            rates[contender.name].append(rate)
            click.echo(f"run {run + 1}/{runs}  {contender.name:<10} {rate:>8,.0f} jobs/s", err=True)

    summaries = {name: _summary(values) for name, values in rates.items()}
    pairs = [(a.name, b.name) for a in contenders for b in contenders if b.requirements and not a.requirements]
    ratios = {f"{ours} / {peer}": _ratio(rates[ours], rates[peer]) for ours, peer in pairs}
    for name, summary in summaries.items():
        click.echo("{:<10} median {median:>8,.0f} jobs/s  ({min:,.0f} to {max:,.0f})".format(name, **summary))
    for pair, ratio in ratios.items():
        click.echo("{}: {of_medians:.2f}x  ({min:.2f} to {max:.2f} run by run)".format(pair, **ratio))
    return {"jobs": jobs, "concurrency": concurrency, "jobs_per_second": summaries, "ratios": ratios}


def await_outcomes(conn: Connection, contender: Contender) -> float:
    """When no job was left unfinished. A poll sees the database as it was when the poll began."""
    deadline = time.monotonic() + _OUTCOME_PATIENCE
    while (now := time.monotonic()) < deadline:
        if not scalar(conn, contender.unfinished):
            return now
        time.sleep(_POLL)
    raise click.ClickException(f"{contender.name} ran every job but did not store every outcome")


def _seconds_to_drain(server: Server, contender: Contender, jobs: int, concurrency: int) -> float:
    with server.fresh_database() as url, connect(url) as conn:
        contender.call("install", url)
        contender.call("enqueue", url, jobs=jobs)
        settle(conn)
        with contender.start("work", url, jobs=jobs, concurrency=concurrency) as worker:
            started = worker.receive()["started"]
            ended = await_outcomes(conn, contender)
        contender.verify(scalar(conn, contender.succeeded), jobs)
    return ended - started


def _summary(values: list[float]) -> dict[str, Any]:
    return {"median": statistics.median(values), "min": min(values), "max": max(values), "runs": values}


def _ratio(ours: list[float], theirs: list[float]) -> dict[str, float]:
    pairs = [a / b for a, b in zip(ours, theirs, strict=True)]
    return {"of_medians": statistics.median(ours) / statistics.median(theirs), "min": min(pairs), "max": max(pairs)}
