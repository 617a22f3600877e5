"""The limits in force: what actors declare, under what operators have set."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

from taskq_sa.models import RateLimit

# A gate is something that a job can wait for. Its name is one of these, and then a key, an actor or a queue.
LOCK, ACTOR_CAP, QUEUE_CAP, ACTOR_RATE, KEYED_RATE = "lock:", "actor:", "queue:", "actor-rate:", "rate:"


class ActorRules(NamedTuple):
    queue: str | None = None
    max_concurrent: int | None = None
    rate_limit: RateLimit | None = None
    paused: bool = False


class QueueRules(NamedTuple):
    max_concurrent: int | None = None
    paused: bool = False


@dataclass(frozen=True)
class Rules:
    actors: Mapping[str, ActorRules] = field(default_factory=dict)
    queues: Mapping[str, QueueRules] = field(default_factory=dict)

    @cached_property
    def gated_actors(self) -> list[str]:
        return [name for name, rules in self.actors.items() if rules.max_concurrent or rules.rate_limit]

    @cached_property
    def gated_queues(self) -> list[str]:
        return [name for name, rules in self.queues.items() if rules.max_concurrent]

    @cached_property
    def paused_actors(self) -> list[str]:
        return [name for name, rules in self.actors.items() if rules.paused]

    @cached_property
    def paused_queues(self) -> list[str]:
        return [name for name, rules in self.queues.items() if rules.paused]

    def caps_of(self, actor: str, queue: str) -> list[str]:
        if not (self.gated_actors or self.gated_queues):
            return []
        return [gate for gate in (ACTOR_CAP + actor, QUEUE_CAP + queue) if self.cap(gate)]

    def places_of(self, actor: str, queue: str | None, lock_key: str | None) -> list[str]:
        """The gates at which a running job holds a place."""
        return self.caps_of(actor, queue or "") + ([] if lock_key is None else [LOCK + lock_key])

    def cap(self, gate: str) -> int | None:
        name = name_in(gate)
        rules = self.actors.get(name) if gate.startswith(ACTOR_CAP) else self.queues.get(name)
        return rules.max_concurrent if rules else None

    def rate(self, actor: str) -> RateLimit | None:
        return self.actors[actor].rate_limit if actor in self.actors else None

    def rate_gate(self, actor: str, rate_key: str | None) -> str | None:
        if self.rate(actor) is None:
            return None
        return ACTOR_RATE + actor if rate_key is None else KEYED_RATE + rate_key


def name_in(gate: str) -> str:
    return gate.partition(":")[2]


def is_rate(gate: str) -> bool:
    return gate.startswith((ACTOR_RATE, KEYED_RATE))


def settings_to_json(options: Mapping[str, Any]) -> dict[str, Any]:
    """Those of an actor's options that `actor_config` keeps."""
    names = "queue", "max_concurrent", "rate_limit", "on_failure", "timeout"
    kept = {name: options[name] for name in names if name in options}
    return kept | {"rate_limit": asdict(kept["rate_limit"])} if kept.get("rate_limit") else kept


def actor_rules(declared: Mapping[str, Any], overrides: Mapping[str, Any], paused: bool) -> ActorRules:
    stored = {**declared, **overrides}
    rate = stored.get("rate_limit")
    if rate:
        # Producers fill the key in, so it is always the one in the code.
        rate = RateLimit(rate["limit"], rate["per"], rate["burst"], (declared.get("rate_limit") or {}).get("key"))
    return ActorRules(stored.get("queue"), stored.get("max_concurrent"), rate, paused)
