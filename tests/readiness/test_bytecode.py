import os
import subprocess
import sys

import pytest

from tests.running import environment

PROGRAM = "from pytest_accelsmoke.worker.bytecode import use_private_cache; use_private_cache(); import torch"


@pytest.fixture
def import_torch(tmp_path):
    """Imports a torch that ships no bytecode, and returns the bytecode that is then in the home folder."""
    (tmp_path / "torch").mkdir()
    (tmp_path / "torch" / "__init__.py").touch()
    (tmp_path / "torch" / "version.py").write_text("__version__ = '2.11.0'")
    (tmp_path / "home").mkdir()

    def run(**more):
        variables = {"HOME": tmp_path / "home", "XDG_CACHE_HOME": None, "PYTHONDONTWRITEBYTECODE": 1, **more}
        subprocess.run([sys.executable, "-c", PROGRAM], env=environment(variables, [tmp_path]), check=True)
        return list((tmp_path / "home").rglob("*.pyc"))

    return run


def test_image_without_bytecode_gets_a_private_cache_for_each_torch(import_torch, tmp_path):
    assert len(import_torch()) == 1
    (folder,) = (tmp_path / "home" / ".cache" / "accelsmoke").iterdir()
    assert folder.stat().st_mode & 0o777 == 0o700
    (tmp_path / "torch" / "version.py").write_text("__version__ = '2.12.0'")
    assert len(import_torch()) == 2


def test_cache_can_be_turned_off(import_torch):
    assert not import_torch(ACCELSMOKE_CACHE="off")


def test_torch_that_has_bytecode_gets_no_cache(import_torch):
    assert not import_torch(PYTHONDONTWRITEBYTECODE=None)
    assert not import_torch()


def test_folder_that_others_can_write_is_not_used(import_torch, tmp_path):
    (tmp_path / "home").chmod(0o777)
    assert not import_torch()


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a folder away")
def test_root_does_not_use_another_users_folder(import_torch, tmp_path):
    os.chown(tmp_path / "home", 12345, 12345)
    assert not import_torch()
