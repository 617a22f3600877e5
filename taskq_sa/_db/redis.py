"""Connecting to the optional Redis, with timeouts that never let it hold anything up for long."""

from typing import Any

from taskq_sa.errors import ConfigurationError

_TIMEOUT = 0.25


def connect(url: str) -> Any:
    """Opens nothing yet."""
    try:
        import redis
        from redis.backoff import NoBackoff
        from redis.retry import Retry
    except ImportError:
        raise ConfigurationError("TASKQ_REDIS_URL needs the `redis` extra of taskq-sa") from None
    limits = {"socket_timeout": _TIMEOUT, "socket_connect_timeout": _TIMEOUT, "retry": Retry(NoBackoff(), 1)}
    try:
        return redis.Redis.from_url(url.strip(), **limits)
    except ValueError:
        raise ConfigurationError("TASKQ_REDIS_URL must be a redis://, rediss:// or unix:// URL") from None
