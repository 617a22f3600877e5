import os
import subprocess
import sys
import sysconfig
import venv

from tests.support.rig import ROOT


def test_the_wheel_runs_the_demo_outside_the_checkout(tmp_path):
    def run(*command, cwd=tmp_path):
        env = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"} | {"TMPDIR": str(scratch)}
        return subprocess.run(command, cwd=cwd, env=env, check=True, stdout=subprocess.PIPE, text=True).stdout

    (scratch := tmp_path / "scratch").mkdir()
    run(sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path, cwd=ROOT)
    venv.create(tmp_path / "env", symlinks=True)
    python = tmp_path / "env/bin/python"
    run(sys.executable, "-m", "uv", "pip", "install", "-qn", "--no-deps", "-p", python, *tmp_path.glob("*.whl"))
    # The dependencies are borrowed, so the test needs no network. That folder's editable install is not followed.
    (packages,) = tmp_path.glob("env/lib/*/site-packages")
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))

    assert run(python, "-c", "import taskq_sa; print(taskq_sa.__file__)").startswith(str(packages))
    assert (packages / "taskq_sa/py.typed").exists()
    output = run(tmp_path / "env/bin/taskq", "demo")
    for line in ("still holds 1 job", "attempt 1 failed (ConnectionError", "attempt 2 succeeded", "Decimal('42.50')"):
        assert line in output
    assert not list(scratch.glob("taskq*"))
