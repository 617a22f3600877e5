"""Turning calls into rows, and inserting all of them or none."""

import json
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import sqlalchemy as sa

from taskq_sa._codec.storable import Unstorable, refuse_oversize
from taskq_sa._core import enqueue, session, unique
from taskq_sa._core.hints import ALL_QUEUES
from taskq_sa._core.tables import Tables
from taskq_sa._db import faults
from taskq_sa._policy import keys
from taskq_sa._policy.ids import new_ids
from taskq_sa._policy.options import KEY_COLUMNS, Options, merged, refuse_keyless
from taskq_sa.actors import Actor, Call
from taskq_sa.errors import InvalidArgument, PayloadValidationError

_UNIQUE_VIOLATION = "23505"


class Batch:
    """Making one checks all of its input, so nothing bad reaches the caller's transaction."""

    def __init__(self, t: Tables, calls: Sequence[Call[Any]], given: Options, max_size: int) -> None:
        self._tables, self._given, self._max_size = t, given, max_size
        self._ids = new_ids(len(calls))
        self._keys: dict[int, unique.Key] = {}
        self._unique: dict[unique.Key, tuple[str, str]] = {}
        self._holders: dict[unique.Key, str] = {}
        self._tries = 0
        self.queues: set[str] = set()
        shared: dict[object, tuple[str, Options]] = {}
        plain = []
        for index, (job_id, call) in enumerate(zip(self._ids, calls, strict=True)):
            if not isinstance(call, Call):
                advice = f"; write {call.name}.job(...)" if isinstance(call, Actor) else ", as actor.job(...) returns"
                raise InvalidArgument(f"only a Call can be enqueued, not {type(call).__name__}{advice}")
            kind = call if call._options else call._declared or call.actor
            try:
                tail, literal_keys = shared.get(kind) or shared.setdefault(kind, self._shared_part(call))
                refuse_oversize("payload", call._json, max_size)
            except Unstorable as error:
                raise PayloadValidationError(f"{call.actor}: {error}") from None
            if not (literal_keys or call._keys):
                plain.append(enqueue.row(job_id, call._json, tail))
                continue
            own = call._keys | literal_keys
            row = enqueue.row(job_id, call._json, f"{json.dumps(own)[1:-1]},{tail}")
            if "unique_key" in own:
                key = self._keys[index] = call.actor, own["unique_key"]
                self._unique.setdefault(key, (job_id, row))
            else:
                plain.append(row)
        self._documents = list(enqueue.documents(plain))

    @property
    def statements(self) -> int:
        return len(self._documents) + len(self._unique) // 1000

    @property
    def has_unique_keys(self) -> bool:
        return bool(self._unique)

    def insert(self, conn: sa.Connection) -> None:
        whole: AbstractContextManager[object] = nullcontext()
        if session.is_autocommit(conn) and (self._unique or len(self._documents) > 1):
            whole = session.transaction(conn)
        elif len(self._documents) + len(self._unique) > 1:
            whole = conn.begin_nested()
        with whole:
            self.insert_within(conn)

    def insert_within(self, conn: sa.Connection) -> None:
        """In a transaction whose owner rolls it back if this fails."""
        for document in self._documents:
            enqueue.insert(conn, self._tables, document)
        if self._unique:
            self._holders = unique.insert(conn, self._tables, self._unique)

    def insert_once(self, conn: sa.Connection) -> None:
        """On a connection of our own, where it is tried again after a lost reply."""
        self._tries += 1
        try:
            self.insert(conn)
        except sa.exc.DBAPIError as error:
            # The ids are ours, so if they exist, an earlier try committed.
            if self._tries == 1 or faults.sqlstate(error) != _UNIQUE_VIOLATION:
                raise

    def jobs(self) -> list[tuple[str, bool]]:
        """For each call, the id of its job and whether this batch created that."""
        jobs = [(job_id, True) for job_id in self._ids]
        for index, key in self._keys.items():
            jobs[index] = self._holders[key], self._holders[key] == self._ids[index]
        return jobs

    def _shared_part(self, call: Call[Any]) -> tuple[str, Options]:
        own = merged(self._given, call._options)
        declared = call._declared._options if call._declared else None
        refuse_keyless(declared, own)
        if "metadata" in own:
            refuse_oversize("metadata", json.dumps(own["metadata"], ensure_ascii=False), self._max_size)
        self.queues.add(own.get("queue", declared["queue"]) if declared else ALL_QUEUES)
        literal_keys = {column: keys.stored(own[option]) for option, column in KEY_COLUMNS.items() if option in own}
        return enqueue.shared_fields(call.actor, declared, own), literal_keys
