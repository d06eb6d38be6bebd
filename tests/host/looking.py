"""The host's inspections, by the kind of back end. The kind `other` is one from outside."""

from unittest import mock

from pytest_accelsmoke.backends import inspection, registry
from pytest_accelsmoke.backends.base import Backend
from pytest_accelsmoke.host import resources
from pytest_accelsmoke.host.variables import ARITHMETIC, acting


class OtherBackend(Backend):
    kind = "other"
    discover = synchronize = None


def backend_for(kind):
    return OtherBackend() if kind == "other" else registry.backend_for(kind)


def inspect_layers(kind, environ, torch_count):
    return inspection.inspect_layers(backend_for(kind), environ, torch_count)


def inspect_packages(kind):
    return inspection.inspect_packages(backend_for(kind))


def inspect_variables(kind, environ):
    return inspection.inspect_variables(backend_for(kind), environ)


def inspect_resources(kind, temp_folder):
    return resources.inspect_resources(backend_for(kind).needs(), temp_folder)


def arithmetic_overrides(kind, environ):
    return [switch.name for switch in acting(backend_for(kind).switches, environ) if switch.code == ARITHMETIC]


def open_monitor(kind):
    return backend_for(kind).open_monitor()


def after_the_checks(monitor, device, samples=()):
    """An Ascend's monitor looks again only if some time has passed."""
    with mock.patch("pytest_accelsmoke.backends.ascend.monitor._CURRENT_SECONDS", 0):
        return monitor.health_under_load(device, list(samples))
