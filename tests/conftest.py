import gc
import logging
import os
import zlib
from contextlib import closing
from urllib.parse import urlsplit

import psycopg
import pytest
from hypothesis import settings
from psycopg import sql

from taskq_sa._embedded import EmbeddedPostgres
from tests.support.redis_server import RedisServer
from tests.support.rig import DRIVERS, Rig, with_driver
from tests.support.schemas import MigratedSchemas

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

# Full collections walk all that was imported, and stall the workers that run in this process.
gc.set_threshold(10_000, 10, 10)

GIVEN_URL = os.environ.get("TASKQ_TEST_DATABASE_URL")


# Their tests take seconds each, and are about processes and timing more than about drivers.
ONE_DRIVER_EACH = """
    admin cancel cron debounce doctor limits limits_order maintenance metrics outages recovery runtime_control
    stopping timeouts traces_and_logs watchdog
"""


def pytest_addoption(parser):
    parser.addoption("--all-drivers", action="store_true", help="Run the slow tests on every driver too.")


def pytest_collection_modifyitems(config, items):
    """The slow tests of a file take turns at the drivers."""

    def sits_out(item):
        driver = getattr(item, "callspec", None) and item.callspec.params.get("driver")
        turn = DRIVERS[zlib.crc32(item.originalname.encode()) % len(DRIVERS)]
        return item.path.stem.removeprefix("test_") in ONE_DRIVER_EACH.split() and driver not in (None, turn)

    if not config.getoption("all_drivers"):
        config.hook.pytest_deselected(items=list(filter(sits_out, items)))
        items[:] = [item for item in items if not sits_out(item)]


def make_logins_cheap(url):
    """Tests make thousands of connections, and by default each hashes the password 4096 times."""
    with psycopg.connect(url, autocommit=True) as conn:
        if conn.info.server_version >= 160000:
            conn.execute("SET scram_iterations = 1")
            conn.execute(sql.SQL("ALTER ROLE CURRENT_USER PASSWORD {}").format(urlsplit(url).password))


@pytest.fixture(scope="session")
def database_url():
    if GIVEN_URL:
        yield GIVEN_URL
        return
    with EmbeddedPostgres(settings={"fsync": "off", "max_prepared_transactions": "2"}) as server:
        make_logins_cheap(server.url)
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


@pytest.fixture(scope="session")
def _schemas(database_url):
    with closing(MigratedSchemas(with_driver(database_url, "psycopg"))) as schemas:
        yield schemas


@pytest.fixture
def rig(database_url, _schemas, driver, tmp_path):
    """A migrated schema of its own, once for each driver."""
    with _schemas.lend() as schema, Rig(database_url, driver, tmp_path, schema, keep_schema=True) as rig:
        yield rig


@pytest.fixture
def one_rig(database_url, _schemas, tmp_path):
    """The same, for what no driver has a part in."""
    with _schemas.lend() as schema, Rig(database_url, "asyncpg", tmp_path, schema, keep_schema=True) as rig:
        yield rig


@pytest.fixture
def bare_rig(database_url, driver, tmp_path):
    with Rig(database_url, driver, tmp_path) as rig:
        yield rig


@pytest.fixture(scope="session")
def _own_server():
    with EmbeddedPostgres(settings={"wal_writer_delay": "10s"}) as server:
        make_logins_cheap(server.url)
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
