"""Where token buckets are kept: in PostgreSQL, or in Redis in its place."""

import asyncio
import logging
import time
from collections.abc import Callable, Collection, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import sqlalchemy as sa
from sqlalchemy.util import await_only

from taskq_sa._core import buckets, server
from taskq_sa._core.tables import Tables, tables
from taskq_sa._db import redis
from taskq_sa._log import log_sparingly
from taskq_sa._policy.buckets import Bucket
from taskq_sa._telemetry import catalogue as m
from taskq_sa._telemetry.metrics import Metrics
from taskq_sa.settings import Settings

T = TypeVar("T")

_REST_AFTER_FAILURE = 1.0
# A key lives until its bucket is full again and no longer held.
_KEEP = """
local keep = math.ceil(1000 * ARGV[1]) + 1000
if redis.call('PTTL', KEYS[1]) < keep then redis.call('PEXPIRE', KEYS[1], keep) end
"""
_WRITE = "redis.call('HSET', KEYS[1], 'tokens', ARGV[2], 'at', ARGV[3])" + _KEEP
_HOLD = (
    "if tonumber(redis.call('HGET', KEYS[1], 'held_until') or 0) < tonumber(ARGV[2]) then"
    " redis.call('HSET', KEYS[1], 'held_until', ARGV[2]) end" + _KEEP
)


class StoreUnavailable(Exception):
    pass


class PostgresStore:
    def __init__(self, t: Tables, metrics: Metrics) -> None:
        self._tables, self._metrics = t, metrics

    def denied(self, gates: int) -> None:
        self._metrics.add(m.DENIALS, gates, "store_unavailable")

    def read(self, conn: sa.Connection, gates: Collection[str]) -> dict[str, Bucket]:
        try:
            return buckets.read(conn, self._tables, gates)
        except Exception as error:  # It ends the transaction, so the whole claim is tried again.
            self._metrics.add(m.STORE_FAILURES, 1, type(error).__name__)
            self.denied(len(gates))
            raise

    def write(self, conn: sa.Connection, spent: Mapping[str, tuple[Bucket, float]], now: float) -> None:
        buckets.write(conn, self._tables, spent)

    def hold(self, conn: sa.Connection, gate: str, seconds: float) -> None:
        buckets.hold(conn, self._tables, gate, seconds)

    def close(self) -> None:
        pass


class RedisStore(PostgresStore):
    """The gates' locks and the clock stay PostgreSQL's, so Redis takes only the writes."""

    def __init__(self, t: Tables, metrics: Metrics, url: str) -> None:
        super().__init__(t, metrics)
        self._redis = redis.connect(url)
        self._thread = ThreadPoolExecutor(1, "taskq-redis")
        self._prefix = ""
        self._rests_until = 0.0

    def read(self, conn: sa.Connection, gates: Collection[str]) -> dict[str, Bucket]:
        hashes = self._send(conn, [("HMGET", self._key(conn, gate), *Bucket._fields) for gate in gates])
        fields = ({name: float(v) for name, v in zip(Bucket._fields, stored, strict=True) if v} for stored in hashes)
        return {gate: Bucket(**known) for gate, known in zip(gates, fields, strict=True)}

    def write(self, conn: sa.Connection, spent: Mapping[str, tuple[Bucket, float]], now: float) -> None:
        calls = [(self._key(conn, gate), full_at - now, b.tokens, b.at) for gate, (b, full_at) in spent.items()]
        self._send(conn, [("EVAL", _WRITE, 1, *call) for call in calls])

    def hold(self, conn: sa.Connection, gate: str, seconds: float) -> None:
        until = server.clock(conn).timestamp() + seconds
        self._send(conn, [("EVAL", _HOLD, 1, self._key(conn, gate), seconds, until)])

    def close(self) -> None:
        self._thread.shutdown(wait=False)
        self._redis.close()

    def _key(self, conn: sa.Connection, gate: str) -> str:
        self._prefix = self._prefix or f"taskq:{server.database_name(conn)}:{self._tables.schema}:"
        return self._prefix + gate

    def _send(self, conn: sa.Connection, commands: list[tuple[object, ...]]) -> list[Any]:
        def send() -> list[Any]:
            pipeline = self._redis.pipeline(transaction=False)
            for command in commands:
                pipeline.execute_command(*command)
            return list(pipeline.execute())

        if time.monotonic() < self._rests_until:  # So that each claim does not wait for it anew.
            raise StoreUnavailable
        try:
            return self._off_the_loop(send) if conn.dialect.is_async else send()
        except Exception as error:
            self._rests_until = time.monotonic() + _REST_AFTER_FAILURE
            self._metrics.add(m.STORE_FAILURES, 1, type(error).__name__)
            log_sparingly(logging.WARNING, "rate_limit.store_unavailable", f"rate-limited jobs wait for Redis: {error}")
            raise StoreUnavailable from None

    def _off_the_loop(self, function: Callable[[], T]) -> T:
        return await_only(asyncio.get_running_loop().run_in_executor(self._thread, function))


def store_for(settings: Settings, metrics: Metrics) -> PostgresStore:
    t = tables(settings.schema)
    return PostgresStore(t, metrics) if settings.redis_url is None else RedisStore(t, metrics, settings.redis_url)
