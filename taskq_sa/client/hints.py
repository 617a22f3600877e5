"""Telling workers that there is work, without ever blocking or failing the caller.

A commit that notifies takes a server-wide lock, so hints never go in the caller's transaction. They come from one
lazy thread with its own connection, at a rate that time bounds, however many jobs there are.
"""

import logging
import os
import threading
import time
import weakref
from collections.abc import Collection
from functools import partial

import sqlalchemy as sa

from taskq_sa._core import hints, session
from taskq_sa._core.tables import Tables
from taskq_sa._db import engines, faults
from taskq_sa._db.link import Link
from taskq_sa._log import log

_GAP = 0.01
_GAP_AFTER_FAILURE = 1.0
_IDLE = 30.0

_parents_senders: list[object] = []  # Kept, as collecting one could close the parent's connection.


class Hints:
    def __init__(self, engine: sa.Engine, t: Tables) -> None:
        self._engine, self._tables = engine, t
        self._sender = _Sender(engine, t)
        self._uncommitted: weakref.WeakKeyDictionary[sa.Connection, set[str]] = weakref.WeakKeyDictionary()

    def send(self, queues: Collection[str]) -> None:
        if not queues:
            return
        if self._sender.pid != os.getpid():
            _parents_senders.append(self._sender)
            self._sender = _Sender(self._engine, self._tables)
        self._sender.send(queues)

    def send_at_commit(self, conn: sa.Connection, queues: Collection[str]) -> None:
        """The event comes just before the commit, which a worker's next few polls make up for."""
        if session.is_autocommit(conn):
            return self.send(queues)
        if conn not in self._uncommitted:
            self._uncommitted[conn] = set()
            sa.event.listen(conn, "commit", self._on_commit)
        self._uncommitted[conn].update(queues)

    def close(self) -> threading.Thread | None:
        """Ask the sender to send what it holds and end. Returns its thread, if there is one to wait for."""
        sender, self._sender = self._sender, _Sender(self._engine, self._tables)
        if sender.pid != os.getpid():
            _parents_senders.append(sender)
            return None
        return sender.close()

    def _on_commit(self, conn: sa.Connection) -> None:
        if queues := self._uncommitted.get(conn):
            self.send(queues)
            queues.clear()


class _Sender:
    def __init__(self, engine: sa.Engine, t: Tables) -> None:
        self.pid = os.getpid()
        self._engine, self._tables = engine, t
        self._changed = threading.Condition(threading.Lock())
        self._queues: set[str] = set()
        self._thread: threading.Thread | None = None
        self._link: Link | None = None
        self._closing = False

    def send(self, queues: Collection[str]) -> None:
        with self._changed:
            self._queues.update(queues)
            self._changed.notify()
            if self._thread is None:
                thread = threading.Thread(
                    target=partial(engines.run_in_this_thread, self._engine, self._run), name="taskq-hints", daemon=True
                )
                try:
                    thread.start()
                except RuntimeError:  # No thread to be had. Workers poll.
                    return
                self._thread = thread

    def close(self) -> threading.Thread | None:
        with self._changed:
            self._closing = True
            self._changed.notify()
            return self._thread

    def _run(self) -> None:
        link = self._link = Link(self._engine, 5.0)
        try:
            while queues := self._take():
                gap = _GAP
                try:
                    link.run(hints.notify, self._tables, queues)
                except Exception as error:
                    log(logging.DEBUG, "hint.failed", error=faults.describe(error))
                    gap = _GAP_AFTER_FAILURE
                if not self._closing:
                    time.sleep(gap)
        finally:
            link.close()

    def _take(self) -> set[str]:
        with self._changed:
            self._changed.wait_for(lambda: self._queues or self._closing, _IDLE)
            queues, self._queues = self._queues, set()
            if not queues:
                self._thread = None
            return queues
