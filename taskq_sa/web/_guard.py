"""Who may ask for what. Every request passes here first, also those for files and for paths that do not exist."""

import hmac
import os
import re
import secrets
from collections.abc import Callable
from urllib.parse import urlsplit

import flask
from flask import g, request
from werkzeug.exceptions import Forbidden, HTTPException, Unauthorized

from taskq_sa.errors import ConfigurationError

Identify = Callable[[], str | None]  # Gives the operator's name if it is known, and raises to refuse them.

VERDICT = "taskq_sa.verdict"
LOOPBACK = ("localhost", "127.0.0.1", "::1")

_COOKIE = "taskq_csrf"
_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
        "form-action 'self'; frame-ancestors 'none'; base-uri 'none'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cross-Origin-Resource-Policy": "same-origin",
}


def checked_password(given: str | None) -> str | None:
    password = os.environ.get("TASKQ_UI_PASSWORD") or None if given is None else given
    if password is not None and not (isinstance(password, str) and password.strip()):
        raise ConfigurationError("the admin pages' password must be text that is not empty")
    return password


def by_password(password: str) -> Identify:
    def identify() -> str | None:
        given = request.authorization
        if not (given and given.type == "basic" and _same(given.password or "", password)):
            raise Unauthorized("Sign in with the password, under any user name.")
        return given.username

    return identify


def by_host() -> str | None:
    verdict = request.environ.get(VERDICT)
    # Only these two, since a response that refuses, or an anonymous user, is as true as any other object.
    if verdict is not True and not (isinstance(verdict, str) and verdict):
        raise Forbidden("Sign in to the application first.")
    return None if verdict is True else verdict


def by_loopback() -> str | None:
    """Another site can point its own name at this machine, but cannot change the name that the browser sends."""
    if re.sub(r":\d+$", "", request.headers.get("Host", "").lower()).strip("[]") not in LOOPBACK:
        raise Forbidden("With no password, these pages answer only at localhost.")
    return None


def install(app: flask.Flask, identify: Identify, *, read_only: bool) -> None:
    @app.before_request
    def admit() -> flask.Response | None:
        try:
            g.operator = identify()
        except HTTPException as refusal:
            challenge = {"WWW-Authenticate": 'Basic realm="taskq", charset="UTF-8"'} if refusal.code == 401 else {}
            return flask.Response(refusal.description, refusal.code, challenge, mimetype="text/plain")
        g.csrf = request.cookies.get(_COOKIE) or secrets.token_urlsafe()
        if request.method not in ("GET", "HEAD"):
            if _is_cross_site() or not _same(request.form.get("csrf", ""), g.csrf):
                raise Forbidden("This form did not come from these pages. Load the page again, and repeat the change.")
            if read_only:
                raise Forbidden("These pages are read-only.")
        return None

    @app.after_request
    def harden(response: flask.Response) -> flask.Response:
        response.headers.update(_HEADERS)
        response.headers["Cache-Control"] = "private, no-cache" if request.endpoint == "static" else "no-store"
        if "csrf" in g and g.csrf != request.cookies.get(_COOKIE):
            set_cookie(response, _COOKIE, g.csrf)
        return response


def set_cookie(response: flask.Response, name: str, value: str, max_age: int | None = None) -> None:
    path = request.script_root or "/"
    response.set_cookie(name, value, max_age, path=path, secure=request.is_secure, httponly=True, samesite="Lax")


def _is_cross_site() -> bool:
    """A neighbour on another port or subdomain can set our cookie, so the token alone would not do."""
    if site := request.headers.get("Sec-Fetch-Site"):
        return site not in ("same-origin", "none")
    origin = request.headers.get("Origin")
    try:
        return origin is not None and urlsplit(origin).netloc.lower() != request.headers.get("Host", "").lower()
    except ValueError:
        return True


def _same(given: str, expected: str) -> bool:
    return hmac.compare_digest(given.encode(errors="replace"), expected.encode(errors="replace"))
