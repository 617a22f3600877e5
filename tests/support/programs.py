"""Other programs that tests need."""

import os
import shutil

import pytest


def missing(what):
    """CI must not pass by skipping."""
    (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{what} is not installed")


def program(*names):
    """The path of the first that is installed."""
    path = f"{os.environ['PATH']}{os.pathsep}/usr/sbin"
    return next(filter(None, (shutil.which(name, path=path) for name in names)), None) or missing(names[0])
