"""One life of a worker: its parts, and the order in which they start and stop."""

import asyncio
import logging
import os
import socket
import time
from collections.abc import Callable
from dataclasses import dataclass
from uuid import UUID

import sqlalchemy as sa

from taskq_sa._core import heartbeat, version
from taskq_sa._core.claim import Claimant
from taskq_sa._core.tables import tables
from taskq_sa._db import faults
from taskq_sa._db.engines import Source
from taskq_sa._db.link import Link, LoopLink
from taskq_sa._log import log
from taskq_sa._policy.ids import new_ids
from taskq_sa._policy.outcomes import Change, Outcome
from taskq_sa.actors import AnyActor
from taskq_sa.errors import SchemaError
from taskq_sa.settings import Settings
from taskq_sa.worker.claimer import Claimer
from taskq_sa.worker.clients import Clients
from taskq_sa.worker.heartbeat import Heartbeat
from taskq_sa.worker.ledger import Ledger
from taskq_sa.worker.listener import Listener
from taskq_sa.worker.maintenance import Maintenance
from taskq_sa.worker.run import Run
from taskq_sa.worker.runner import Runner
from taskq_sa.worker.threads import call_on
from taskq_sa.worker.waits import wait_for
from taskq_sa.worker.writer import Writer

_START_PATIENCE = 5.0


@dataclass(frozen=True)
class Plan:
    """What a `Worker` was given, checked."""

    source: Source
    engine: sa.Engine
    listen_engine: sa.Engine
    settings: Settings
    actors: dict[str, AnyActor]
    queues: list[str]


class Runtime:
    def __init__(self, plan: Plan) -> None:
        self.engine, self.actors, self.queues = plan.engine, plan.actors, plan.queues
        self.settings = settings = plan.settings
        self.tables = tables(settings.schema)
        homes = {name: actor.__module__ for name, actor in plan.actors.items()}
        me = UUID(new_ids(1)[0])
        self.profile = heartbeat.Profile(
            me, socket.gethostname(), os.getpid(), plan.queues, settings.concurrency, homes
        )
        self.claimant = Claimant(me, list(plan.actors), settings.lock_lease)
        self.stopping = False
        self._loop = asyncio.get_running_loop()
        self._until_idle = False

        def link(engine: sa.Engine) -> LoopLink:
            return LoopLink(Link(engine, settings.call_timeout, idle_timeout=settings.lock_lease / 3))

        self.link = link(plan.engine)
        self.clients = Clients(plan.source, settings)
        self.ledger = Ledger(settings.lock_lease)
        self.claimer = Claimer(self)
        self.runner = Runner(self._finished)
        self.writer = Writer(self, link(plan.engine))
        self.heartbeat = Heartbeat(self)
        self._maintenance = Maintenance(self)
        self._listener = Listener(self, link(plan.listen_engine))

    async def register(self) -> None:
        """Check the schema and announce the worker. Raises if it cannot work."""
        try:
            await self.link.call(
                lambda link: faults.with_retries(link.engine, _START_PATIENCE, lambda: link.run(self._register))
            )
        except BaseException as error:
            await self.link.close()
            if isinstance(error, sa.exc.DBAPIError):
                raise SchemaError(f"the worker cannot use its schema: {faults.describe(error)}") from None
            raise

    async def serve(self, until_idle: bool) -> None:
        """Work until `stop`, then finish the running jobs."""
        self._until_idle = until_idle
        self.heartbeat.start()
        self._maintenance.start()
        tasks = [asyncio.create_task(self.writer.run(), name="taskq-writer")]
        if self.settings.listen:
            tasks.append(asyncio.create_task(self._listener.run(), name="taskq-listener"))
        try:
            await self.claimer.run(until_idle)
            self.stopping = True
            tasks.append(asyncio.create_task(self._maintenance.stop(self.settings.call_timeout)))
            await self._drain()
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, self._maintenance.stop(self.settings.call_timeout), return_exceptions=True)
            await self.heartbeat.stop(self.settings.call_timeout)
            self.runner.close()
            await self.clients.close()
            await self.link.close()
            log(logging.INFO, "worker.stopped", worker_id=self.profile.id)

    def stop(self) -> None:
        if not self.stopping:
            log(logging.INFO, "worker.stopping", "finishing the running jobs", running=len(self.runner.active))
        self.stopping = True
        self.claimer.wake()
        self.claimer.room.set()

    def soon(self, function: Callable[..., object], *args: object) -> None:
        """Call a function on the worker's loop, from any thread."""
        call_on(self._loop, function, *args)

    def written(self, changes: list[Change]) -> None:
        """A batch of outcomes is stored. `changes` leaves out the plain successes."""
        self.claimer.room.set()
        if any(change.status == "pending" for change in changes):
            self.claimer.hint()
        elif self._until_idle and not self.ledger.runs:
            self.claimer.wake()
        if any(0 < change.delay < self.settings.sweep_interval for change in changes):
            self._maintenance.wake()

    def _finished(self, run: Run, outcome: Outcome) -> None:
        self.writer.add(run, outcome)  # First, so that a small batch is stored before the next claim.
        self.claimer.room.set()

    def _register(self, conn: sa.Connection) -> None:
        version.require_usable(conn, self.tables)
        for name, module in heartbeat.homes_elsewhere(conn, self.tables, self.profile).items():
            message = "a live worker has an actor of this name from another module, and either may run its jobs"
            log(logging.WARNING, "actor.name_shared", message, actor=name, here=self.profile.actors[name], there=module)
        heartbeat.beat(conn, self.tables, self.profile, self.settings.lock_lease)
        log(
            logging.INFO,
            "worker.started",
            worker_id=self.profile.id,
            queues=",".join(self.queues),
            actors=len(self.actors),
            concurrency=self.settings.concurrency,
        )

    async def _drain(self) -> None:
        while self.runner.active:
            await wait_for(self.claimer.room, 1)
        # Past a lease the jobs are somebody else's, and their outcomes would be refused.
        give_up = time.monotonic() + self.settings.lock_lease
        while self.ledger.runs and (left := give_up - time.monotonic()) > 0:
            await wait_for(self.claimer.room, left)
        if self.ledger.runs:
            log(logging.ERROR, "outcomes.dropped", "these jobs will run again", jobs=len(self.ledger.runs))
