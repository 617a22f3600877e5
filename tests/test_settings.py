from datetime import timedelta

import pytest

from taskq_sa import ConfigurationError
from taskq_sa.settings import database_url, worker_settings


@pytest.mark.parametrize("spelled", [90, 90.0, "90", " 90 ", "90s", "90 S", "1.5m", "1m 30s", "1min30sec", "90000ms"])
def test_durations_in_their_usual_forms(spelled, monkeypatch):
    assert worker_settings({"lock_lease": spelled}).lock_lease == 90
    monkeypatch.setenv("TASKQ_LOCK_LEASE", f'"{spelled}"\r')
    assert worker_settings({}).lock_lease == 90


def test_an_argument_wins_over_a_variable_and_an_empty_variable_is_unset(monkeypatch):
    monkeypatch.setenv("TASKQ_LOCK_LEASE", "5")
    monkeypatch.setenv("TASKQ_MAX_CONCURRENCY", "")
    monkeypatch.setenv("TASKQ_QUEUES", " mail, default,,mail ")
    monkeypatch.setenv("TASKQ_PGBOUNCER", "Yes")
    settings = worker_settings({"lock_lease": timedelta(seconds=12)})
    assert (settings.lock_lease, settings.concurrency, settings.pgbouncer) == (12, 8, True)
    assert settings.queues == ("mail", "default")


def test_timings_derive_from_the_lease():
    fast, usual = worker_settings({"lock_lease": 3}), worker_settings({})
    assert (fast.heartbeat_interval, fast.sweep_interval) == (0.5, 0.5)
    assert (usual.lock_lease, usual.heartbeat_interval, usual.sweep_interval) == (60, 10, 1)


def test_a_contradiction_shows_its_arithmetic():
    with pytest.raises(ConfigurationError, match=r"\(25 s\) = 75 s is more than lock_lease \(60 s\)"):
        worker_settings({"heartbeat_interval": 25})


@pytest.mark.parametrize(
    ("variable", "value"),
    [
        ("TASKQ_LOCK_LEASE", "1,5"),
        ("TASKQ_LOCK_LEASE", "nan"),
        ("TASKQ_LOCK_LEASE", "5 fortnights"),
        ("TASKQ_SWEEP_INTERVAL", "0"),
        ("TASKQ_MAX_CONCURRENCY", "0"),
        ("TASKQ_MAX_CONCURRENCY", "many"),
        ("TASKQ_PGBOUNCER", "maybe"),
        ("TASKQ_MAX_PAYLOAD_SIZE", "1 TB"),
    ],
)
def test_a_bad_variable_is_named(variable, value, monkeypatch):
    monkeypatch.setenv(variable, value)
    with pytest.raises(ConfigurationError, match=variable):
        worker_settings({})


def test_our_own_url_variable_comes_first(monkeypatch):
    monkeypatch.setenv("DATABASE_URL", "postgres:///app")
    assert database_url() == "postgres:///app"
    monkeypatch.setenv("TASKQ_DATABASE_URL", "postgres:///queue")
    assert database_url() == "postgres:///queue"
