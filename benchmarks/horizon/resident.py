"""A program that lives through all the rounds, and takes its orders on its standard input."""

import json
import os
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager

from benchmarks.contenders import _SETTINGS, ROOT, Contender, Process
from benchmarks.programs.protocol import URL_VARIABLE


class Resident(Process):
    def order(self, **order: object) -> None:
        """Returns once the program has answered."""
        assert self._popen.stdin
        print(json.dumps(order), file=self._popen.stdin, flush=True)
        self.receive()


@contextmanager
def resident(contender: Contender, program: str, command: str, url: str, **arguments: object) -> Iterator[Resident]:
    """Runs `program` in the contender's environment."""

    argv = [contender.interpreter(), "-m", f"benchmarks.programs.{program}", command, json.dumps(arguments)]
    env = {name: value for name, value in os.environ.items() if not name.startswith(_SETTINGS)}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(argv, cwd=ROOT, env=env | {URL_VARIABLE: url}, text=True, **pipes) as popen:
        try:
            yield Resident(contender.name, popen)
        finally:
            popen.kill()
