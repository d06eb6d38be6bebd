"""Finds the back end for a kind."""

import importlib
from typing import TYPE_CHECKING

from pytest_accelsmoke.backends.base import Backend, Unusable
from pytest_accelsmoke.errors import InputError
from pytest_accelsmoke.host.installed import uses_torch_tpu
from pytest_accelsmoke.results import Finding

if TYPE_CHECKING:
    from importlib.metadata import EntryPoints

ENTRY_POINT_GROUP = "accelsmoke.backends"

_BUILT_IN = {
    "cuda": "nvidia.backend.CudaBackend",
    "tpu": "tpu.xla.TpuBackend",
    "xla": "tpu.xla.XlaBackend",
    "npu": "ascend.backend.NpuBackend",
    "cpu": "cpu.CpuBackend",
}


def parse_kind(text: str) -> str:
    kind = text.strip().lower()
    if kind in _BUILT_IN or kind == "auto":
        return kind
    added = sorted(entry.name.lower() for entry in _entry_points())
    if kind not in added:
        raise InputError(f"unknown kind {text!r}; choose from {', '.join([*_BUILT_IN, 'auto', *added])}")
    return kind


def backend_for(kind: str) -> Backend:
    """Raises Unusable for `auto` on a machine with no accelerator, and for an added back end that will not load."""
    if kind == "auto":
        kind = _kind_on_this_machine()
    if kind not in _BUILT_IN:
        return _added_backend(kind)
    name = "tpu.torchtpu.TorchTpuBackend" if kind == "tpu" and uses_torch_tpu() else _BUILT_IN[kind]
    module, _, class_name = name.rpartition(".")
    backend: Backend = getattr(importlib.import_module(f"{__package__}.{module}"), class_name)()
    return backend


def _kind_on_this_machine() -> str:
    from pytest_accelsmoke.backends.tpu.chips import present_kind

    if kind := present_kind():
        return kind
    message = "no accelerator found: this machine shows no GPU, TPU or Ascend NPU, on the PCI bus or in /dev"
    fix = "Use a node or a container that has one, or check the processor with --accel=cpu."
    raise Unusable(Finding("no-accelerator", "fail", "environment", message, fix, "configure"))


def _added_backend(kind: str) -> Backend:
    entry = next(entry for entry in _entry_points() if entry.name.lower() == kind)
    try:
        backend: Backend = entry.load()()
    except Exception as error:
        message = f"the {kind} back end cannot be imported: {entry.value} raised {error!r}"
        fix = f"Reinstall it: pip install --force-reinstall {entry.dist.name if entry.dist else entry.module}"
        raise Unusable(Finding("import-failed", "fail", "environment", message, fix, "configure")) from error
    return backend


def _entry_points() -> "EntryPoints":
    from importlib.metadata import entry_points

    return entry_points(group=ENTRY_POINT_GROUP)
