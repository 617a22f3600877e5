"""Log records with a stable event name and fields. Never pass a payload or a result."""

import json
import logging
import re
import time
from contextlib import suppress

logger = logging.getLogger("taskq_sa")

LOG_FORMAT = "%(asctime)s %(levelname)-7s %(message)s"

_last_logged: dict[str, float] = {}


def log(level: int, event: str, message: str = "", *, traceback: str | None = None, **fields: object) -> None:
    if logger.isEnabledFor(level):
        pairs = " ".join(f"{key}={_quoted(value)}" for key, value in fields.items() if value is not None)
        line = " ".join(part for part in (event, printable(message), pairs) if part)
        # Indented, so that a line break in an exception's message cannot pass for a record of its own.
        line += "".join(f"\n    {printable(part)}" for part in (traceback or "").splitlines())
        with suppress(Exception):  # A host's broken filter or handler must not end one of the worker's loops.
            logger.log(level, "%s", line, extra={"event": event, "fields": fields})


def log_sparingly(level: int, event: str, message: str = "", *, traceback: str | None = None) -> None:
    """For faults that repeat on every try: at most one record of an event in ten seconds."""
    now = time.monotonic()
    if now - _last_logged.get(event, -10.0) >= 10:
        _last_logged[event] = now
        log(level, event, message, traceback=traceback)


def printable(text: str) -> str:
    """Escape control characters, so that users' text cannot drive a terminal."""
    return text if text.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def _quoted(value: object) -> str:
    text = str(value)
    return text if re.fullmatch(r"[\w.:/@,+-]+", text) else printable(json.dumps(text, ensure_ascii=False))
