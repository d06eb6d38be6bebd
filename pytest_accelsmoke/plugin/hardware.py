"""The devices that a user's tests run on, found once for each session."""

import contextlib
import pickle
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import pytest

from pytest_accelsmoke.backends.base import Backend, Inventory
from pytest_accelsmoke.backends.cpu import CpuBackend
from pytest_accelsmoke.backends.registry import backend_for, parse_kind, present_kind, synonyms
from pytest_accelsmoke.engine.discovery import discover, without_repeats
from pytest_accelsmoke.engine.loader import Loader
from pytest_accelsmoke.engine.startup import Startup
from pytest_accelsmoke.errors import InputError
from pytest_accelsmoke.plugin.locks import holding
from pytest_accelsmoke.plugin.settings import read_settings
from pytest_accelsmoke.results import Device, Finding
from pytest_accelsmoke.settings import Settings
from pytest_accelsmoke.text import counted, one_line

HARDWARE = pytest.StashKey["Hardware"]()
WORKER_INPUT = "accelsmoke_hardware"


@dataclass
class Hardware:
    settings: Settings
    kind: str
    backend: Backend | None = None
    inventory: Inventory = field(default_factory=lambda: Inventory([], {}))
    devices: list[Device] = field(default_factory=list)
    # Why it cannot be used.
    failures: list[Finding] = field(default_factory=list)
    add_cleanup: Callable[[Callable[[], Any]], None] | None = None
    _startup: Startup | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "add_cleanup": None, "_startup": None}

    def or_fail(self) -> "Hardware":
        if self.failures:
            first = self.failures[0]
            pytest.fail(one_line(f"{self.kind} cannot be used: {first.message}. Fix: {first.fix}"), pytrace=False)
        return self

    def loaded_backend(self) -> Backend:
        """The back end, imported into this process."""
        backend = self.backend or backend_for(self.kind)
        backend.load()
        return backend

    def loader(self) -> Loader:
        """For workers outside this process. It lasts for the session, so that torch is imported once."""
        if self._startup is None:
            self._startup = Startup(self.kind)
            if self.add_cleanup is not None:
                self.add_cleanup(self._startup.close)
        if self._startup.loader is None:
            pytest.fail(one_line(str(self._startup.refusal and self._startup.refusal.message)), pytrace=False)
        return self._startup.loader


def hardware_of(config: pytest.Config) -> Hardware:
    if HARDWARE not in config.stash:
        if sent := getattr(config, "workerinput", {}).get(WORKER_INPUT):
            config.stash[HARDWARE] = pickle.loads(sent)
        else:
            # A TPU admits one process at a time, even only to be listed.
            with holding(config, ["discovery"]):
                config.stash[HARDWARE] = _find(_settings(config), _kind(config))
    config.stash[HARDWARE].add_cleanup = config.add_cleanup
    return config.stash[HARDWARE]


def device_parameters(config: pytest.Config, test: pytest.Item) -> list[Any]:
    """Where there is no device, one parameter still: the test must be skipped or failed, not vanish."""
    kind = _kind(config)
    hardware = hardware_of(config) if _wrong_kind(kind, test) is None else None
    if hardware is None or hardware.failures:
        return [pytest.param(None, id=kind)]
    return [pytest.param(device.id, id=device.id) for device in hardware.devices]


def reason_to_skip(config: pytest.Config, test: pytest.Item) -> str | None:
    """For the `accel` marker. Hardware that was asked for by name and is absent fails the test instead."""
    was_named = _settings(config).kind != "auto"
    wrong_kind = _wrong_kind(_kind(config), test)
    if wrong_kind and not was_named:
        return wrong_kind
    count = len(hardware_of(config).or_fail().devices)
    needed = max(marker.kwargs.get("min_devices", 1) for marker in test.iter_markers("accel"))
    return wrong_kind or (f"needs {counted(needed, 'device')}, and there are {count}" if count < needed else None)


def _wrong_kind(kind: str, test: pytest.Item) -> str | None:
    for marker in test.iter_markers("accel"):
        try:
            kinds = [parse_kind(str(name)) for name in marker.args]
            if unknown := set(marker.kwargs) - {"min_devices"}:
                raise InputError(f"unknown argument {min(unknown)}; it takes kinds and min_devices")
        except InputError as error:
            # Or a misspelt kind would skip the test for ever.
            pytest.fail(f"the accel marker: {error}", pytrace=False)
        serves = {*synonyms(kind), *(["xla"] if kind == "tpu" else []), *(["auto"] if kind != "cpu" else [])}
        if kinds and not serves.intersection(kinds):
            return f"needs {' or '.join(kinds)}, and this run is on {kind}"
    return None


def _settings(config: pytest.Config) -> Settings:
    if HARDWARE in config.stash:
        return config.stash[HARDWARE].settings
    try:
        return read_settings(config)
    except InputError as error:
        pytest.exit(one_line(str(error)), pytest.ExitCode.USAGE_ERROR)


def _kind(config: pytest.Config) -> str:
    if HARDWARE in config.stash:
        return config.stash[HARDWARE].kind
    kind = _settings(config).kind
    was_typed = config.getoption("accel") is not None
    return kind if kind != "auto" else present_kind() or ("auto" if was_typed else "cpu")


def _find(settings: Settings, kind: str) -> Hardware:
    if kind == "cpu" and settings.expect is None:
        with contextlib.suppress(ImportError, OSError, RuntimeError):  # A broken torch is diagnosed below.
            inventory = CpuBackend().discover(settings.devices)
            return Hardware(settings, kind, CpuBackend(), inventory, inventory.devices)
    # In another process: a wedged driver must not hang the collection, nor a TPU be taken by it.
    startup = Startup(kind)
    try:
        if startup.loader is None:
            return Hardware(settings, startup.kind, failures=list(filter(None, [startup.refusal])))
        found = discover(startup.loader, settings)
    finally:
        startup.close()
    failures = [finding for finding in without_repeats(found.report.findings, []) if finding.severity == "fail"]
    return Hardware(settings, startup.kind, startup.loader.backend, found.inventory, found.selected, failures)
