"""Finding actors and schedules in modules and packages."""

import importlib
import os
import pkgutil
from collections.abc import Iterable, Iterator
from types import ModuleType
from typing import NamedTuple

from taskq_sa.actors import Actor, AnyActor
from taskq_sa.errors import ConfigurationError
from taskq_sa.schedules import Schedule
from taskq_sa.worker.child import address_of

Declared = AnyActor | Schedule
Source = Declared | ModuleType | str


class Found(NamedTuple):
    actors: dict[str, AnyActor]
    schedules: dict[str, Schedule]


def discover(*groups: Source | Iterable[Source]) -> Found:
    listed = [source for group in groups for source in _listed(group)]
    found = Found({}, {})
    for each in (each for source in listed for each in _declared_in(source)):
        if isinstance(each, Actor):
            _add(each, found.actors)
        elif found.schedules.setdefault(each.name, each) is not each:
            raise ConfigurationError(f"two schedules are named {each.name!r}; give one of them another name")
    if not found.actors:
        where = ", ".join(str(getattr(source, "__name__", source)) for source in listed) or "an empty list"
        raise ConfigurationError(f"no actors were found in {where}; declare one with @actor")
    return found


def _listed(group: Source | Iterable[Source]) -> list[Source]:
    return list(group) if isinstance(group, Iterable) and not isinstance(group, str) else [group]


def _add(actor: AnyActor, actors: dict[str, AnyActor]) -> None:
    first = actors.setdefault(actor.name, actor)
    if first is not actor:
        raise ConfigurationError(
            f"two actors are named {actor.name!r}, in {first.__module__} and in {actor.__module__}; "
            "give one of them another with @actor(name=...)"
        )
    _ = actor._codecs  # An annotation that cannot be resolved should stop the start, not each job.
    if actor._options.get("executor") == "process" and address_of(actor) is None:
        raise ConfigurationError(f"actor {actor.name}: to run in a process, it must be importable from its module")
    if actor._failure_handler:
        _add(actor._failure_handler, actors)


def _declared_in(source: object) -> Iterator[Declared]:
    if isinstance(source, Actor | Schedule):
        yield source
    elif isinstance(source, str | ModuleType):
        for module in _with_submodules(_imported(source) if isinstance(source, str) else source):
            # type(), because isinstance() would wake a lazy proxy such as Flask's `request`.
            for value in list(vars(module).values()):
                if issubclass(type(value), Actor | Schedule):
                    yield value
                elif type(value) in (list, tuple):  # Schedules are often made in a loop.
                    yield from (item for item in value if issubclass(type(item), Schedule))
    else:
        raise ConfigurationError(f"{source!r} is not an actor or a module; is @actor missing?")


def _imported(spelled: str) -> ModuleType:
    name = spelled.strip()
    if name.endswith(".py") or os.sep in name:  # A path, as a shell completes it.
        name = os.path.relpath(name).removesuffix(".py").replace(os.sep, ".").removesuffix(".__init__")
    if not name or name.startswith("."):
        raise ConfigurationError(f"{spelled!r} is not a module below the current folder; give one such as myapp.jobs")
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):
            raise  # The module exists, and its traceback shows what it lacks.
        raise ConfigurationError(f"no module named {name!r} can be imported from {os.getcwd()}") from None


def _with_submodules(module: ModuleType) -> Iterator[ModuleType]:
    yield module
    for found in pkgutil.iter_modules(getattr(module, "__path__", ())):
        if found.name != "__main__":
            yield from _with_submodules(importlib.import_module(f"{module.__name__}.{found.name}"))
