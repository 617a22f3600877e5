"""A worker's copy of the limits in force, and what they leave it to serve."""

import logging
from collections.abc import Mapping

import sqlalchemy as sa

from taskq_sa._core import config
from taskq_sa._core.gates import Viewer
from taskq_sa._core.tables import Tables
from taskq_sa._log import log
from taskq_sa._policy.rules import Rules, actor_rules, settings_to_json
from taskq_sa.actors import AnyActor


class Config:
    """`viewer` is replaced and never changed, so any thread may read it."""

    def __init__(self, t: Tables, actors: Mapping[str, AnyActor], queues: tuple[str, ...]) -> None:
        self._tables, self._actors, self._given_queues = t, actors, queues
        self._declared = {name: settings_to_json(actor._options) for name, actor in actors.items()}
        self._version: object = None
        self._homes: set[str] = set()
        self._adopt(Rules())

    def register(self, conn: sa.Connection) -> None:
        config.register(
            conn, self._tables, {name: (a.__module__, self._declared[name]) for name, a in self._actors.items()}
        )
        self.refresh(conn)

    def refresh(self, conn: sa.Connection) -> bool:
        """Whether anything changed."""
        version, before = config.version(conn, self._tables), self.viewer
        if version != self._version:
            self._adopt(config.rules(conn, self._tables, self._declared))
            if self._version is not None and self.viewer is not before:
                log(logging.INFO, "config.changed", queues=",".join(self.viewer.queues), actors=len(self.viewer.actors))
            self._version = version
        return self.viewer is not before

    def _adopt(self, stored: Rules) -> None:
        # An actor that was deregistered while this worker runs keeps the limits in its code.
        own = {name: actor_rules(declared, {}, False) for name, declared in self._declared.items()}
        rules = Rules({**own, **stored.actors}, stored.queues)
        if hasattr(self, "viewer") and rules == self.viewer.rules:
            return
        # With no queues given it follows an actor that was moved, and still serves the jobs that were left behind.
        homes = {queue for name, actor in self._actors.items() for queue in (actor.queue, rules.actors[name].queue)}
        self._homes |= set(filter(None, homes))  # A job that was running in a former one may come back to it.
        self.queues = list(self._given_queues) or sorted(self._homes)
        self.viewer: Viewer = Viewer(
            [name for name in self._actors if name not in rules.paused_actors],
            [name for name in self.queues if name not in rules.paused_queues],
            rules,
        )
