"""The node around the devices. These run without torch, while torch is still being imported.

A check of scope `node` is given, by name, any of `backend` (None if there is none), `kind`, `environment`, `path`
and `last_look`, which has the network's ports as the node's last record has them.
"""

import os
from collections.abc import Mapping
from pathlib import Path

from pytest_accelsmoke.backends.base import Backend
from pytest_accelsmoke.checks.spec import check
from pytest_accelsmoke.host.network.inspection import EarlierLook
from pytest_accelsmoke.host.readings import Monitor, Needs
from pytest_accelsmoke.results import Device, Inspection

POSITION = 10


@check("packages", scope="node")
def test_packages_are_installed_and_match(backend: Backend | None) -> Inspection:
    from pytest_accelsmoke.backends.inspection import inspect_packages

    return inspect_packages(backend)


@check("variables", scope="node")
def test_no_variable_changes_the_arithmetic(backend: Backend | None, environment: Mapping[str, str]) -> Inspection:
    from pytest_accelsmoke.backends.inspection import inspect_variables

    return inspect_variables(backend, environment) if backend else Inspection()


@check("resources", scope="node")
def test_host_has_room_for_a_job(backend: Backend | None, last_look: EarlierLook) -> Inspection:
    from pytest_accelsmoke.host.resources import inspect_resources

    needs = backend.needs() if backend else Needs()
    return inspect_resources(needs, Path(os.environ.get("TMPDIR") or "/tmp"), last_look)


@check("path", scope="node", each="paths")
def test_folder_answers_and_has_room(path: Path) -> Inspection:
    from pytest_accelsmoke.host.resources import inspect_path

    return inspect_path(path)


@check("checkpoint", scope="node", each="checkpoints")
def test_checkpoint_is_whole(path: Path) -> Inspection:
    from pytest_accelsmoke.checkpoints.verify import inspect_checkpoint

    return inspect_checkpoint(path)


@check("health", scope="health")
def test_driver_reports_no_fault(monitor: Monitor, device: Device) -> Inspection | None:
    return monitor.health(device)


@check("site", scope="site")
def test_site(folder: Path, test_ids: list[str]) -> None:
    """Stands for each test of --accel-checks."""
