import logging
import os

import pytest
from hypothesis import settings

from taskq_sa._embedded import EmbeddedPostgres
from tests.support.redis_server import RedisServer
from tests.support.rig import DRIVERS, Rig

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

GIVEN_URL = os.environ.get("TASKQ_TEST_DATABASE_URL")


@pytest.fixture(scope="session")
def database_url():
    if GIVEN_URL:
        yield GIVEN_URL
        return
    with EmbeddedPostgres(settings={"fsync": "off", "max_prepared_transactions": "2"}) as server:
        yield server.url


@pytest.fixture(autouse=True)
def no_ambient_settings(monkeypatch):
    for name in os.environ:
        if name.startswith("TASKQ_") or name in ("DATABASE_URL", "KUBERNETES_SERVICE_HOST"):
            monkeypatch.delenv(name)


@pytest.fixture(autouse=True)
def no_internal_errors(caplog):
    """A worker survives its own bugs by logging them, which must not let a test pass."""
    yield
    records = [r for r in caplog.get_records("call") if r.levelno >= logging.ERROR]
    events = [(r, getattr(r, "event", "")) for r in records]
    assert not [r.getMessage() for r, event in events if event.endswith(".failed") and not event.startswith("job.")]


@pytest.fixture(params=DRIVERS)
def driver(request):
    return request.param


@pytest.fixture
def rig(database_url, driver, tmp_path):
    """A migrated schema of its own, once for each driver."""
    with Rig(database_url, driver, tmp_path) as rig:
        rig.client.migrate()
        yield rig


@pytest.fixture
def one_rig(database_url, tmp_path):
    """The same, for what no driver has a part in."""
    with Rig(database_url, "asyncpg", tmp_path) as rig:
        rig.client.migrate()
        yield rig


@pytest.fixture
def bare_rig(database_url, driver, tmp_path):
    with Rig(database_url, driver, tmp_path) as rig:
        yield rig


@pytest.fixture(scope="session")
def _own_server():
    with EmbeddedPostgres(settings={"wal_writer_delay": "10s"}) as server:
        yield server


@pytest.fixture
def own_server(_own_server):
    """A server that the test may stop and crash."""
    yield _own_server
    _own_server.stop()
    _own_server.start()


@pytest.fixture(scope="session")
def redis_server(tmp_path_factory):
    server = RedisServer(tmp_path_factory.mktemp("r"))
    yield server
    server.close()
