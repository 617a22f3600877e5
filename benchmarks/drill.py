"""Each incident must fire its alert and be named by the doctor, and both must clear once it is mended."""

import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import click

from benchmarks.drill_stage import Stage
from benchmarks.programs.drill_jobs import deaf, noop, one_at_a_time
from benchmarks.server import wait_until
from taskq_sa import Call

_PATIENCE = 90


class Incident(NamedTuple):
    alert: str
    check: str
    script: Callable[[Stage], Iterator[None]]  # Causes it, yields, and mends it.


def run(url: str, names: Iterable[str]) -> dict[str, Any]:
    results, violations = {}, []
    with tempfile.TemporaryDirectory() as folder, Stage(url, Path(folder)) as stage:
        stage.open()
        _seconds_until(lambda: len(stage.query("up == 1") or ()) == 3)
        for name in names:
            result = results[name] = _play(stage, INCIDENTS[name])
            click.echo(f"{name}: " + ", ".join(f"{key} {value}" for key, value in result.items()))
            violations += [f"{name}: {step} never came" for step, value in result.items() if value is None]
    return {"incidents": results, "violations": violations}


def _play(stage: Stage, incident: Incident) -> dict[str, Any]:
    def is_quiet() -> bool:
        return not stage.firing() and not stage.problems()

    result: dict[str, Any] = {"quiet_before": _seconds_until(is_quiet)}
    with contextmanager(incident.script)(stage):
        result["alert"] = _seconds_until(lambda: incident.alert in stage.firing())
        result["diagnosis"] = stage.problems().get(incident.check)
        result["also_firing"] = sorted(stage.firing() - {incident.alert})
    return result | {"all_clear": _seconds_until(is_quiet)}


def _seconds_until(condition: Callable[[], bool]) -> float | None:
    began = time.monotonic()
    while not condition():
        if time.monotonic() - began > _PATIENCE:
            return None
        time.sleep(0.5)
    return round(time.monotonic() - began, 1)


def _holding(stage: Stage, statement: str) -> Iterator[None]:
    conn = stage.connection()
    conn.execute(statement)
    yield
    conn.close()


def _all_workers_die(stage: Stage) -> Iterator[None]:
    stage.kill_workers()
    _seconds_until(lambda: "leader" in stage.problems())  # The database knows once their leases are over.
    yield
    stage.start_workers()


def _unserved_queue(stage: Stage) -> Iterator[None]:
    handle = stage.client.enqueue(noop.job(), queue="nobodys")
    yield
    stage.client.cancel(handle.id)


def _unknown_actor(stage: Stage) -> Iterator[None]:
    handle = stage.client.enqueue(Call("misspelt"))
    yield
    stage.client.cancel(handle.id)


def _backlog_behind_a_cap(stage: Stage) -> Iterator[None]:
    stage.client.enqueue_many([one_at_a_time.job()] * 20)
    yield
    stage.client.cancel_where(actor=one_at_a_time.name)


def _due_job_is_locked(stage: Stage) -> Iterator[None]:
    handle = stage.client.enqueue(noop.job(), delay=1)
    yield from _holding(stage, f"BEGIN; SELECT FROM taskq.jobs WHERE id = '{handle.id}' FOR UPDATE")


def _dead_workers_job_is_locked(stage: Stage) -> Iterator[None]:
    handle = stage.client.enqueue(one_at_a_time.job())
    wait_until(stage.conn, f"SELECT status = 'running' FROM taskq.jobs WHERE id = '{handle.id}'")
    for _ in _holding(stage, f"BEGIN; SELECT FROM taskq.jobs WHERE id = '{handle.id}' FOR UPDATE"):
        stage.kill_workers()
        stage.start_workers()
        yield
    stage.client.cancel(handle.id)


def _factory_breaks(stage: Stage) -> Iterator[None]:
    (stage.folder / "broken").touch()
    yield
    (stage.folder / "broken").unlink()
    stage.client.enable_schedule("fragile")


def _job_ignores_a_cancel(stage: Stage) -> Iterator[None]:
    handle = stage.client.enqueue(deaf.job(5))
    wait_until(stage.conn, f"SELECT status = 'running' FROM taskq.jobs WHERE id = '{handle.id}'")
    stage.client.cancel(handle.id)
    yield
    wait_until(stage.conn, "SELECT count(*) = 1 FROM taskq.workers WHERE expires_at > now()")  # Its worker exits.
    stage.start_workers()


def _open(statement: str) -> Callable[[Stage], Iterator[None]]:
    return lambda stage: _holding(stage, statement)


INCIDENTS = {
    "all-workers-dead": Incident("LeaderSplitBrainOrNoLeader", "leader", _all_workers_die),
    "pinned-horizon": Incident("HorizonPinned", "horizon", _open("BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT 1")),
    "unserved-queue": Incident("QueueUnserved", "unserved_queues", _unserved_queue),
    "unknown-actor": Incident("StrandedJobs", "stranded_jobs", _unknown_actor),
    "backlog": Incident("QueueDepthHigh", "backlog", _backlog_behind_a_cap),
    "stalled-promotion": Incident("ScheduledBacklogGrowing", "promotion", _due_job_is_locked),
    "expired-lease": Incident("RunningLeaseExpired", "expired_leases", _dead_workers_job_is_locked),
    "locked-leader": Incident(
        "LeaderLockContention", "leader", _open("BEGIN; SELECT FROM taskq.maintenance_leader FOR UPDATE")
    ),
    "locked-schedule": Incident(
        "CronLockContention", "schedules", _open("BEGIN; SELECT FROM taskq.cron_schedules FOR UPDATE")
    ),
    "broken-factory": Incident("CronScheduleDisabled", "schedules", _factory_breaks),
    "abandoned-job": Incident("AbandonedJobs", "abandoned_jobs", _job_ignores_a_cancel),
}
