"""A job's report of its progress as JSON. Whatever it was given, this never raises."""

import json
from contextlib import suppress
from typing import Any

from taskq_sa._codec.failures import escaped

_LONGEST_MESSAGE = 1000


def encode(fraction: Any, message: object) -> str:
    share = text = None
    with suppress(Exception):
        if fraction == fraction:  # Not NaN.
            share = round(min(max(float(fraction), 0.0), 1.0), 6)
    with suppress(Exception):
        if message is not None:
            text = escaped(str(message)[:_LONGEST_MESSAGE])
    return json.dumps({"fraction": share, "message": text})
