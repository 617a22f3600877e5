"""The gateway's client."""

import json
import os
from contextlib import closing
from http.client import HTTPConnection
from typing import Any


class CardDeclined(Exception):
    pass


def charge(card: str, cents: int, *, reference: str, idempotency_key: str) -> str:
    body = {"card": card, "cents": cents, "reference": reference}
    return _call("POST", "/charges", body, {"Idempotency-Key": idempotency_key})["id"]


def refund(charge_id: str) -> None:
    """Refunding a charge again changes nothing."""
    _call("POST", "/refunds", {"charge_id": charge_id}, {})


def unrefunded_charges() -> list[dict[str, Any]]:
    return _call("GET", "/charges", None, {})


def _call(method: str, path: str, body: object, headers: dict[str, str]) -> Any:
    with closing(HTTPConnection(os.environ.get("GATEWAY", "127.0.0.1:8099"), timeout=10)) as http:
        http.request(method, path, None if body is None else json.dumps(body), headers)
        reply = http.getresponse()
        if reply.status == 402:
            raise CardDeclined
        if reply.status != 200:
            raise ConnectionError(f"the gateway answered {reply.status}")
        return json.load(reply)
