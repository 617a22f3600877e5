"""What operators can change. Each change is recorded in `job_events`, with who made it."""

from collections.abc import Callable
from typing import Any

import flask
from flask import g, request

from taskq_sa import _checks
from taskq_sa._core import control, events
from taskq_sa._words import counted
from taskq_sa.errors import InvalidArgument
from taskq_sa.web import _site
from taskq_sa.web._guard import set_cookie
from taskq_sa.web._pages import NOTICE, as_filter, chosen_filters

actions = flask.Blueprint("actions", __name__, url_prefix="/do")

_DONE = {"retry": "Retried", "cancel": "Cancelled"}


@actions.post("/jobs/<any(retry, cancel):verb>")
def some_jobs(verb: str) -> flask.Response:
    client, ids = _site.current().client, [_checks.uuid("a job's id", each) for each in request.form.getlist("id")]
    with events.signed(g.operator, "ui"):
        refused = [job_id for job_id in ids if not getattr(client, verb)(job_id)]
    if not ids:
        return _back("Tick some jobs first.")
    why = (
        f" {len(refused):,} left unchanged: {client._operations.control.why_not(verb, refused[0])}." if refused else ""
    )
    return _back(f"{_DONE[verb]} {counted(len(ids) - len(refused), 'job')}.{why}")


@actions.post("/matching/<any(retry, cancel):verb>")
def matching_jobs(verb: str) -> flask.Response | str:
    operations, given = _site.current().client._operations.control, chosen_filters(request.form)
    action, where = getattr(control, verb), as_filter(given)
    if "confirmed" not in request.form:
        total = operations.count_changeable(action, where)
        return flask.render_template("confirm.html", verb=verb, given=given, total=total, back=_return_path())
    with events.signed(g.operator, "ui"):
        return _back(f"{_DONE[verb]} {counted(operations.change_all(action, where, None), 'job')}.")


@actions.post("/<any(queue, actor):kind>/<any(pause, resume):verb>")
def pause(kind: str, verb: str) -> flask.Response:
    return _change(kind, f"{verb}d", getattr(_site.current().client, f"{verb}_{kind}"))


@actions.post("/<any(queue, actor):kind>/cap")
def cap(kind: str) -> flask.Response:
    client, text = _site.current().client, request.form.get("cap", "").strip()
    if text and not (text.isascii() and text.isdigit() and len(text) < 10):
        raise InvalidArgument(f"a cap must be a whole number, or empty for none, not {_checks.shown(text)}")
    limit = int(text) if text else None

    def change(name: str) -> None:
        if kind == "queue":
            client.set_queue_max_concurrent(name, limit)
        else:
            client.set_actor_config(name, max_concurrent=limit)

    return _change(kind, "uncapped" if limit is None else "capped", change, max_concurrent=limit)


@actions.post("/schedule/<any(enable, disable, run):verb>")
def schedule(verb: str) -> flask.Response:
    done = "fired" if verb == "run" else f"{verb}d"
    return _change("schedule", done, getattr(_site.current().client, f"{verb}_schedule"))


@actions.post("/worker/drain")
def drain() -> flask.Response:
    def ask(worker_id: str) -> None:
        if not _site.current().client._operations.control.ask_to_drain([worker_id], [], []):
            raise InvalidArgument("that worker is no longer alive")

    return _change("worker", "drained", ask)


def _change(kind: str, done: str, change: Callable[[str], object], **detail: Any) -> flask.Response:
    site, name = _site.current(), request.form.get("name", "")
    change(name)
    with events.signed(g.operator, "ui"):
        site.db.run(lambda conn: events.record(conn, site.db.tables, f"{kind}_{done}", {None: {"name": name} | detail}))
    return _back(
        "The worker will finish its jobs and exit." if kind == "worker" else f"{done.capitalize()} {kind} {name}."
    )


def _return_path() -> str:
    """Only ever one of our own pages."""
    path = request.form.get("back", "")
    return path if path[:1] == "/" and path[1:2].isalnum() and path.isprintable() else "/"


def _back(notice: str) -> flask.Response:
    _site.current().hurry()
    response = flask.Response(status=303, headers={"Location": request.script_root + _return_path()})
    set_cookie(response, NOTICE, notice[:300], 30)
    return response
