import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import sqlalchemy as sa
from alembic.autogenerate import compare_metadata
from alembic.operations import Operations
from alembic.runtime.migration import MigrationContext
from alembic.script import ScriptDirectory

from taskq_sa import SchemaError
from taskq_sa._core import migrate, version
from taskq_sa._core.tables import tables
from tests.support.jobs import add, noop
from tests.support.rig import ROOT, Rig

NEXT = """
import sqlalchemy as sa
revision, down_revision, oldest_code, transactional = "9998", {head!r}, {oldest!r}, False

def upgrade(op, schema):
    op.create_index("by_actor", "jobs", ["actor"], schema=schema, postgresql_concurrently=True, if_not_exists=True)
"""


@pytest.fixture
def newer_release(tmp_path, monkeypatch):
    """Makes this process a later release, with a revision that cannot run in a transaction."""

    def become():
        shutil.copytree(ROOT / "migrations", tmp_path / "migrations")
        (tmp_path / "migrations/versions/9998_next.py").write_text(NEXT.format(head=version.HEAD, oldest=version.HEAD))
        modules = [script.module for script in ScriptDirectory(tmp_path / "migrations").walk_revisions()][::-1]
        monkeypatch.setattr(migrate, "revisions", lambda: modules)
        monkeypatch.setattr(version, "HEAD", "9998")

    return become


def migrate_at_once(rig, count=4):
    clients, barrier = [rig.new_client() for _ in range(count)], threading.Barrier(count)

    def run(client):
        barrier.wait()
        return client.migrate()

    with ThreadPoolExecutor(count) as pool:
        return sorted(revision for applied in pool.map(run, clients) for revision in applied)


def test_the_migrated_schema_is_the_declared_one(one_rig):
    assert migrate.revisions()[-1].revision == version.HEAD
    ours = {"include_schemas": True, "include_name": lambda name, kind, _: kind != "schema" or name == one_rig.schema}
    with one_rig.admin.connect() as conn:
        differences = compare_metadata(MigrationContext.configure(conn, opts=ours), tables(one_rig.schema).metadata)
    # Only the revisions know the indexes, which the buffer counts hold to their statements.
    assert [change for change in differences if change[0] != "remove_index"] == []


def test_revisions_can_be_undone(one_rig):
    with one_rig.admin.connect() as conn:
        for revision in reversed(migrate.revisions()):
            revision.downgrade(Operations(MigrationContext.configure(conn)), one_rig.schema)
        assert sa.inspect(conn).get_table_names(one_rig.schema) == ["taskq_version"]


def test_each_revision_is_applied_once_when_many_migrate_at_once(bare_rig):
    assert migrate_at_once(bare_rig) == [revision.revision for revision in migrate.revisions()]
    assert bare_rig.client.migrate() == []


@pytest.mark.parametrize("schema", ["select", 'My "Odd" schéma; 100% :x $1.'])
def test_any_schema_name_works(database_url, driver, tmp_path, schema):
    with Rig(database_url, driver, tmp_path, schema + driver * (schema != "select")) as rig:
        rig.client.migrate()
        rig.start_worker(add)
        assert rig.client.enqueue(add.job(1, 2), delay=0.01).result(timeout=20) == 3


def test_a_schema_can_be_shared_with_other_tables(bare_rig):
    bare_rig.sql("CREATE SCHEMA {s}; CREATE TABLE {s}.alembic_version AS SELECT 'theirs' AS version_num")
    bare_rig.client.migrate()
    assert (bare_rig.client.count(), bare_rig.value("TABLE {s}.alembic_version")) == (0, "theirs")


def test_a_missing_schema_says_what_to_run_and_spares_the_callers_transaction(bare_rig):
    tx = bare_rig.connection()
    with pytest.raises(SchemaError, match=f"run `taskq migrate --schema {bare_rig.schema}`"):
        bare_rig.client.enqueue(noop.job(), tx=tx)
    assert tx.scalar(sa.select(1)) == 1
    with pytest.raises(SchemaError, match="taskq migrate"):
        bare_rig.drain(noop)


def test_a_schema_that_is_dropped_later_says_so_too(rig):
    rig.client.count()
    rig.sql("DROP SCHEMA {s} CASCADE")
    with pytest.raises(SchemaError, match="taskq migrate"):
        rig.client.enqueue(noop.job())


def test_somebody_elses_tables_are_left_alone(bare_rig):
    bare_rig.sql("CREATE SCHEMA {s}; CREATE TABLE {s}.jobs (title text)")
    for use in (bare_rig.client.migrate, bare_rig.client.count, lambda: bare_rig.drain(noop)):
        with pytest.raises(SchemaError, match=r"did not create \(jobs\); choose another name"):
            use()
    assert sa.inspect(bare_rig.admin).get_table_names(bare_rig.schema) == ["jobs"]


def test_old_workers_run_through_an_upgrade_that_builds_an_index_concurrently(rig, newer_release):
    old = rig.spawn_worker()
    newer_release()
    with pytest.raises(SchemaError, match="this taskq_sa needs 9998; run `taskq migrate"):
        rig.new_client().count()
    assert migrate_at_once(rig) == ["9998"]
    assert rig.value("SELECT indisvalid FROM pg_index WHERE indexrelid = '{s}.by_actor'::regclass")
    assert rig.client.enqueue(add.job(1, 2)).result(timeout=20) == 3
    assert old.poll() is None and rig.spawn_worker("--until-idle").wait(20) == 0


def test_code_that_the_schema_no_longer_supports_is_told_to_upgrade(rig):
    rig.sql("UPDATE {s}.taskq_version SET revision = '9999', oldest_code = '9998'")
    for use in (rig.client.migrate, rig.client.count, lambda: rig.drain(noop)):
        with pytest.raises(SchemaError, match="upgrade the taskq-sa package"):
            use()
