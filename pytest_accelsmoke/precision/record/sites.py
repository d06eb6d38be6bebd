"""Where an operation comes from: its module, the user's line, and for the backward pass the forward line."""

import os
import sys
import sysconfig
import threading
import traceback
from collections import defaultdict
from collections.abc import Iterator
from functools import cache, lru_cache
from pathlib import Path
from threading import get_ident
from types import FrameType
from typing import Any, Literal
from weakref import WeakKeyDictionary

import torch
from torch.nn import Module

from pytest_accelsmoke.precision.findings import Site

Owner = Literal["user", "library", "framework", "engine", "function", "scaler"]

_OWN_FOLDER = str(Path(__file__).parents[2]) + os.sep
_STANDARD_LIBRARY = sysconfig.get_path("stdlib") + os.sep
# DDP, torch.compile, FSDP and activation checkpointing add these to a path.
_WRAPPER_NAMES = {"_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module"}
_PARALLEL_WRAPPERS = (torch.nn.parallel.DistributedDataParallel, torch.nn.DataParallel)
# How many autograd nodes back a backward operation can be traced.
_TRAIL_LENGTH = 1 << 17

_UNNUMBERED = 1 << 63

_next_node_number = torch.autograd._get_sequence_nr
_NOWHERE = Site()
# Most frames are of these, and a set answers faster than `owner_of`.
_FRAMEWORK_FILES: set[str] = set()


@cache
def owner_of(filename: str) -> Owner:
    path = Path(filename)
    if path.name in ("grad_scaler.py", "loss_scaler.py", "sharded_grad_scaler.py"):
        return "scaler"
    if path.parts[-3:] in (("torch", "autograd", "__init__.py"), ("torch", "autograd", "graph.py")):
        return "engine"
    if path.parts[-3:] == ("torch", "autograd", "function.py"):
        return "function"
    for name in ("torch", "torch_npu", "torch_xla"):
        package = getattr(sys.modules.get(name), "__file__", None)
        if package and path.is_relative_to(Path(package).parent):
            return "framework"
    if filename.startswith((_OWN_FOLDER, "<frozen ")):
        return "framework"
    if {"site-packages", "dist-packages"} & set(path.parts):
        return "library"
    return "framework" if filename.startswith(_STANDARD_LIBRARY) else "user"


def frames(frame: FrameType | None) -> Iterator[FrameType]:
    while frame is not None:
        yield frame
        frame = frame.f_back


def full_stack() -> list[str]:
    """Outermost first, as in a traceback."""
    return [
        f"{frame.f_code.co_filename}:{line} in {frame.f_code.co_name}"
        for frame, line in traceback.walk_stack(sys._getframe())
        if not frame.f_code.co_filename.startswith(_OWN_FOLDER)
    ][::-1]


def called_by_scaler(frame: FrameType | None) -> bool:
    for caller in frames(frame):
        owner = owner_of(caller.f_code.co_filename)
        if owner != "framework":
            return owner == "scaler"
    return False


def _site_of(frame: FrameType | None, module: str, stop_at_engine: bool = False) -> Site:
    """Find the innermost line of the user's own code, and that of a library if one is further in."""
    library = None
    while frame is not None:
        filename = frame.f_code.co_filename
        if filename not in _FRAMEWORK_FILES:
            owner = owner_of(filename)
            if owner == "user":
                return _shared_site(module, (filename, frame.f_lineno), library)
            if owner == "library":
                library = library or (filename, frame.f_lineno)
            elif owner == "framework":
                _FRAMEWORK_FILES.add(filename)
            elif owner == "engine" and stop_at_engine:
                break
        frame = frame.f_back
    return _shared_site(module, library, None) if library or not stop_at_engine else _NOWHERE


@lru_cache(maxsize=1 << 16)
def _shared_site(module: str, source: tuple[str, int] | None, within: tuple[str, int] | None) -> Site:
    return Site(module, *(f"{line[0]}:{line[1]}" if line else "" for line in (source, within)))


def _modules_on_stack() -> Iterator[Module]:
    """Yield the modules whose methods are running, innermost first."""
    for frame in frames(sys._getframe(1)):
        owner = frame.f_locals.get("self") if frame.f_code.co_varnames[:1] == ("self",) else None
        if isinstance(owner, Module):
            yield owner


class _Running(threading.local):
    """The modules whose `forward` this thread is in."""

    def __init__(self) -> None:
        # Of the innermost.
        self.path = ""
        # Outermost first, each with the path from which it was called.
        self.modules: list[tuple[Module, str]] = []


class ModulePaths:
    """Names the module that is running, as `ResNet.layer1.0.conv1`."""

    def __init__(self) -> None:
        self._paths: WeakKeyDictionary[Module, str] = WeakKeyDictionary()
        self.running = _Running()

    def enter(self, module: Module, _args: Any) -> None:
        try:
            path = self._paths[module]
        except KeyError:
            self._name(module)
            path = self._paths[module]
        running = self.running
        running.modules.append((module, running.path))
        running.path = path

    def of_caller(self) -> str:
        """Return the path of the innermost module on the call stack, for code that runs without the hooks."""
        module = next(_modules_on_stack(), None)
        if module is not None and module not in self._paths:
            self._name(module)
        return "" if module is None else self._paths[module]

    def leave(self, module: Module, _args: Any, _result: Any) -> None:
        running = self.running
        modules = running.modules
        if modules and modules[-1][0] is module:
            running.path = modules.pop()[1]

    def _name(self, module: Module) -> None:
        if not self.running.path:
            # After `model.forward(x)` or `model.generate(x)`, a child is the first that is seen.
            owners = reversed(list(_modules_on_stack()))
            module = next((owner for owner in owners if any(child is module for child in owner.modules())), module)
        inner = module
        while isinstance(inner, _PARALLEL_WRAPPERS) or "_orig_mod" in inner._modules:
            inner = next(inner.children())
        root = f"{self.running.path}.{type(inner).__name__}".lstrip(".")
        self._paths.update(dict.fromkeys(module.modules(), root))
        for name, child in inner.named_modules(prefix=root):
            self._paths[child] = ".".join(part for part in name.split(".") if part not in _WRAPPER_NAMES)


class _Trail:
    """The sites of a thread's latest autograd nodes, by their sequence numbers."""

    def __init__(self) -> None:
        self._sites: list[Site | None] = [None] * _TRAIL_LENGTH
        self.next_number = _next_node_number()
        self._latest = Site()

    def extend(self, next_number: int, site: Site) -> None:
        # Autograd makes a node just before its operation. Others were made after the previous one, for its views.
        if next_number - self.next_number > 1:
            for number in range(max(self.next_number, next_number - _TRAIL_LENGTH), next_number - 1):
                self._sites[number % _TRAIL_LENGTH] = self._latest
        self._sites[(next_number - 1) % _TRAIL_LENGTH] = site
        self.next_number, self._latest = next_number, site

    def site_of(self, number: int) -> Site | None:
        return self._sites[number % _TRAIL_LENGTH] if 0 < self.next_number - number <= _TRAIL_LENGTH else None


class Locator:
    """Finds the sites of one thread's operations, and of those that autograd's own threads run for it."""

    def __init__(self, modules: ModulePaths) -> None:
        self._modules = modules
        self._home = _Trail()
        self._trails = defaultdict(_Trail, {get_ident(): self._home})
        self._latest_node = -1

    def keep_up(self, node: Any) -> None:
        """Note what later operations need to know of one whose own site is not wanted."""
        if node is not None and (number := node._sequence_nr()) < _UNNUMBERED:
            self._latest_node = number
        if _next_node_number() != self._trails[get_ident()].next_number:
            self.locate(sys._getframe(1).f_back, node)

    def locate(self, frame: FrameType | None, node: Any) -> Site:
        """`node` is the autograd node that is running, if any."""
        next_number, trail = _next_node_number(), self._trails[get_ident()]
        site = _site_of(frame, self._modules.running.path) if node is None else self._backward_site(frame, node, trail)
        if next_number != trail.next_number:
            trail.extend(next_number, site if torch.is_grad_enabled() else self._site_of_apply(frame, site))
        return site

    def _backward_site(self, frame: FrameType | None, node: Any, trail: _Trail) -> Site:
        issuer = _site_of(frame, self._modules.running.path, True)
        if issuer.source and torch.is_grad_enabled():
            return issuer  # Activation checkpointing is running the forward code again.
        if trail is not self._home and all(owner_of(outer.f_code.co_filename) != "engine" for outer in frames(frame)):
            trail = self._home  # The node is not of a graph that this thread built for itself.
        # The node that accumulates a gradient has no number. It runs right after the one that made the gradient.
        if (number := node._sequence_nr()) < _UNNUMBERED:
            self._latest_node = number
        site = trail.site_of(self._latest_node) or _NOWHERE
        return site._replace(within=issuer.source) if issuer.source else site

    def _site_of_apply(self, frame: FrameType | None, site: Site) -> Site:
        """For a custom `autograd.Function`, the line that applies it."""
        for outer in frames(frame):
            if owner_of(outer.f_code.co_filename) == "function":
                return _site_of(outer, site.module)
        return site
