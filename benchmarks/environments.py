"""Cached environments for what must stay out of the project's dependencies: other queues, and charting."""

import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

import click


def python_with(name: str, requirements: Sequence[str]) -> Path:
    """An interpreter of this one's version that has the requirements. With none, this one."""
    if not requirements:
        return Path(sys.executable)
    home = Path(__file__).resolve().with_name(f".venv-{name}")
    python, stamp = home / "bin" / "python", home / "inputs"
    inputs = "\n".join([str(home), sys.version, *requirements])
    if not (python.exists() and stamp.exists() and stamp.read_text() == inputs):
        click.echo(f"Installing {' '.join(requirements)} into {home} (once) ...", err=True)
        subprocess.run([sys.executable, "-m", "venv", "--clear", home], check=True)
        subprocess.run([python, "-m", "pip", "install", "-q", "--disable-pip-version-check", *requirements], check=True)
        stamp.write_text(inputs)  # Last, so that an interrupted install starts over.
    return python
