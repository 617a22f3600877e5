"""A worker's own row, and the leases of its jobs."""

import json
from collections.abc import Mapping, Sequence
from functools import cache
from typing import NamedTuple
from uuid import UUID

import sqlalchemy as sa
from sqlalchemy import func
from sqlalchemy.dialects.postgresql import insert

from taskq_sa._core import finish
from taskq_sa._core.claim import Claimant, Claimed
from taskq_sa._core.sql import NOW, STAMP, Select, array, by_id, const, id_list, interval, json_param, param, values
from taskq_sa._core.tables import Tables

_LEASE_END = NOW + interval(param("lease", sa.Double))


class Profile(NamedTuple):
    id: UUID
    hostname: str
    pid: int
    queues: list[str]
    concurrency: int
    actors: Mapping[str, str]


class Lease(NamedTuple):
    renewed: bool  # False if the row was locked.


def beat(conn: sa.Connection, t: Tables, profile: Profile, lease: float) -> None:
    """Mark the worker as alive, creating its row if there is none."""
    conn.execute(_beat(t), values(**profile._asdict() | {"actors": json.dumps(profile.actors)}, lease=lease))


def goodbye(conn: sa.Connection, t: Tables, worker_id: UUID) -> None:
    conn.execute(sa.delete(t.workers).where(t.workers.c.id == worker_id))


def homes_elsewhere(conn: sa.Connection, t: Tables, profile: Profile) -> dict[str, str]:
    """This worker's actors that a live worker has from another module, and that module."""
    worker = t.workers.c
    others = conn.scalars(sa.select(worker.actors.cast(sa.Text)).where(worker.expires_at > NOW))
    homes = (pair for actors in others for pair in json.loads(actors).items())
    return {name: module for name, module in homes if profile.actors.get(name, module) != module}


def renew(conn: sa.Connection, t: Tables, who: Claimant, jobs: Sequence[Claimed]) -> dict[tuple[str, int], Lease]:
    """Extend the leases. A claim, as (id, claim number), that is missing from the answer is no longer ours."""
    latest = dict(sorted((job.id, job.claim_no) for job in jobs))
    given = values(ids=id_list(latest), claim_nos=json.dumps(latest))
    rows = conn.execute(_renew(t), given | values(worker=who.worker_id, lease=who.lease))
    return {(row.id, row.claim_no): Lease(row.renewed) for row in rows}


def claimed_lately(conn: sa.Connection, t: Tables, who: Claimant, seconds: float) -> list[tuple[str, int]]:
    """The claims of this worker that were made or renewed in the last `seconds`."""
    job = t.jobs.c
    since = NOW + interval(sa.literal(who.lease - seconds, sa.Double))
    mine = job.status == const("running"), job.lock_expires_at >= since, job.locked_by_worker == who.worker_id
    rows = conn.execute(sa.select(job.id.cast(sa.Text), job.claim_no).where(*mine).order_by(job.lock_expires_at))
    return [(row[0], row[1]) for row in rows]


@cache
def _beat(t: Tables) -> sa.Insert:
    alive = {"last_seen_at": NOW, "expires_at": _LEASE_END}
    new = insert(t.workers).values(
        **{name: param(name, t.workers.c[name].type) for name in ("id", "hostname", "pid", "concurrency")},
        queues=array("queues", sa.Text),
        actors=json_param("actors"),
        **alive,
    )
    return new.on_conflict_do_update(index_elements=[t.workers.c.id], set_=alive)


@cache
def _renew(t: Tables) -> Select:
    job = t.jobs.c
    owned = *finish.owned_by_worker(t), job.claim_no == by_id("claim_nos", job.id).cast(sa.Integer)
    renewed = t.update_unlocked(*owned).values(lock_expires_at=_LEASE_END, timer_xid=STAMP).returning(job.id).cte()
    was_renewed = job.id == sa.any_(func.array(sa.select(renewed.c.id).scalar_subquery()))
    return sa.select(job.id.cast(sa.Text).label("id"), job.claim_no, was_renewed.label("renewed")).where(*owned)
