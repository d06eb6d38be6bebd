"""The fixtures and the marker, for users' own tests. Nothing is looked up or imported until a test uses one."""

from __future__ import annotations

from collections.abc import Callable, Generator, Iterator
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    import torch

    from pytest_accelsmoke.plugin.accel import Accel
    from pytest_accelsmoke.plugin.hardware import Hardware

# A suite may define an `accel_device` of its own. Only ours asks for this one.
_DEVICE_ID = "_accel_device_id"
_DEVICES_USED = pytest.StashKey[list[str]]()


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "accel(*kinds, min_devices=1): skip the test where that hardware is absent")


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    if _DEVICE_ID in metafunc.fixturenames:
        from pytest_accelsmoke.plugin.hardware import device_parameters

        metafunc.parametrize(_DEVICE_ID, device_parameters(metafunc.config, metafunc.definition), indirect=True)


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item: pytest.Item) -> None:
    if any(marker.args or marker.kwargs for marker in item.iter_markers("accel")):
        from pytest_accelsmoke.plugin.hardware import reason_to_skip

        if reason := reason_to_skip(item.config, item):
            raise pytest.skip.Exception(reason, _use_item_location=True)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item: pytest.Item) -> Generator[None, Any, Any]:
    report = yield
    if _DEVICES_USED in item.stash:
        # An attribute of a report reaches xdist's controller.
        report.accel_devices = item.stash[_DEVICES_USED]
    return report


@pytest.fixture
def _accel_device_id(request: pytest.FixtureRequest) -> str | None:
    if not hasattr(request, "param"):
        pytest.fail("accel_device makes one test for each device, so name it as an argument", pytrace=False)
    device_id: str | None = request.param
    return device_id


@pytest.fixture
def _accel_hardware(request: pytest.FixtureRequest) -> Iterator[Hardware]:
    """Holds the test's devices against the other workers of xdist: its own one, or else all of them."""
    from pytest_accelsmoke.plugin.hardware import hardware_of
    from pytest_accelsmoke.plugin.locks import holding

    hardware = hardware_of(request.config).or_fail()
    has_one = _DEVICE_ID in request.fixturenames and "accel_ranks" not in request.fixturenames
    used = [request.getfixturevalue(_DEVICE_ID)] if has_one else [device.id for device in hardware.devices]
    if {_DEVICE_ID, "accel_ranks"}.intersection(request.fixturenames):
        request.node.stash[_DEVICES_USED] = used
    with holding(request.config, used):
        yield hardware


@pytest.fixture
def accel_device(_accel_device_id: str, _accel_hardware: Hardware) -> torch.device:
    """A `torch.device`, made current. The test runs once for each device."""
    return _accel_hardware.loaded_backend().activate(int(_accel_device_id.rpartition(":")[2]))


@pytest.fixture
def accel(request: pytest.FixtureRequest, _accel_hardware: Hardware) -> Accel:
    """The back end: `kind`, `devices`, `synchronize()`, and an `assert_close` that knows the device's rounding."""
    from pytest_accelsmoke.plugin.accel import Accel

    # Asking for its kind is no use of a device.
    everything = [device.id for device in _accel_hardware.devices]
    return Accel(_accel_hardware, on_use=lambda: request.node.stash.setdefault(_DEVICES_USED, everything))


@pytest.fixture
def accel_ranks(_accel_hardware: Hardware) -> Callable[..., list[Any]]:
    """Runs a function on every rank of a process group, one rank for each device, and returns their results."""
    from pytest_accelsmoke.plugin.ranks import Ranks

    return Ranks(_accel_hardware)
