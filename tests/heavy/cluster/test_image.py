"""deploy/Dockerfile's steps, with a new virtual environment in place of an image."""

import os
import re
import shutil
import subprocess
import sys

from tests.deploy.site import DEPLOY


def test_the_dockerfile_installs_the_tool_with_its_deploy_files_and_no_torch(tmp_path):
    text = (DEPLOY / "Dockerfile").read_text().replace("/tmp/accelsmoke", str(tmp_path / "source"))
    (tmp_path / "source").mkdir()
    for *sources, destination in map(str.split, re.findall("^COPY (.*)$", text, re.MULTILINE)):
        for source in (DEPLOY.parent / name for name in sources):
            (shutil.copytree if source.is_dir() else shutil.copy)(source, destination)
    subprocess.run([sys.executable, "-m", "venv", tmp_path / "image"], check=True)
    variables = {**os.environ, "PYTHONPATH": "", "PYTHON": str(tmp_path / "image/bin/python")}
    subprocess.run(re.search("^RUN (.*)$", text, re.MULTILINE)[1], shell=True, env=variables, cwd=tmp_path, check=True)
    assert not list(tmp_path.glob("image/lib/*/site-packages/torch"))

    shutil.rmtree(tmp_path / "source")
    install = [tmp_path / "image/bin/accelsmoke", "install", "systemd", "--prefix=hooks"]
    subprocess.run(install, env=variables, cwd=tmp_path, check=True)
    variables["ACCELSMOKE_SITE"] = str(tmp_path / "hooks/site.conf")
    hook = [tmp_path / "hooks/accelsmoke-hook", "periodic", "--accel=cpu"]
    done = subprocess.run(hook, env=variables, capture_output=True, text=True)
    assert (done.returncode, done.stdout.startswith("accelsmoke: NOT READY"), "torch" in done.stdout) == (2, True, True)
