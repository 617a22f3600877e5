"""The project's checks. Run them with `./run test`, which installs the locked tools once for all sessions."""

import os
import sysconfig

import nox

nox.options.default_venv_backend = "none"

# Take the tools from the environment that nox runs in, whether or not it is activated.
os.environ["PATH"] = os.pathsep.join([sysconfig.get_path("scripts"), os.environ.get("PATH", os.defpath)])


@nox.session
def lint(session: nox.Session) -> None:
    """Check style, formatting and the direction of imports."""
    session.run("ruff", "check", ".")
    session.run("ruff", "format", "--check", ".")
    session.run("lint-imports")


@nox.session
def types(session: nox.Session) -> None:
    """Check types."""
    session.run("mypy")


@nox.session
def tests(session: nox.Session) -> None:
    """Run the tests, on an embedded server unless TASKQ_TEST_DATABASE_URL is set. Arguments after -- go to pytest."""
    session.run("pytest", "-n", "3", *session.posargs)


@nox.session(default=False)
def lock(session: nox.Session) -> None:
    """Bring requirements.lock in line with pyproject.toml. Pins that still fit stay, unless given -- --upgrade."""
    session.run(
        "uv",
        "pip",
        "compile",
        "pyproject.toml",
        "--all-extras",
        "--group=dev",
        "--universal",
        "--python-version=3.11",
        "--no-annotate",
        "--custom-compile-command=./run test -s lock",
        "--output-file=requirements.lock",
        "--quiet",
        *session.posargs,
    )
