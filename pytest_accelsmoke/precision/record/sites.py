"""Where an operation comes from: its module, the user's line, and for the backward pass the forward line."""

import os
import sys
import sysconfig
import threading
import traceback
from collections.abc import Iterator
from functools import cache, lru_cache
from pathlib import Path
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
_shared_site = lru_cache(maxsize=1 << 16)(Site)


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


def _lines(frame: FrameType | None, *, stop_at_engine: bool = False) -> tuple[str, str]:
    """The innermost line of the user's own code, and that of a library if one is further in."""
    library = ""
    while frame is not None:
        filename = frame.f_code.co_filename
        owner = owner_of(filename)
        if owner == "user":
            return f"{filename}:{frame.f_lineno}", library
        if owner == "library" and not library:
            library = f"{filename}:{frame.f_lineno}"
        elif owner == "engine" and stop_at_engine:
            break
        frame = frame.f_back
    return library, ""


def _modules_on_stack() -> Iterator[Module]:
    """Yield the modules whose methods are running, innermost first."""
    for frame in frames(sys._getframe(1)):
        owner = frame.f_locals.get("self") if frame.f_code.co_varnames[:1] == ("self",) else None
        if isinstance(owner, Module):
            yield owner


class _Running(threading.local):
    """The modules whose `forward` this thread is in, outermost first."""

    def __init__(self) -> None:
        self.modules: list[tuple[Module, str]] = []


class ModulePaths:
    """Names the module that is running, as `ResNet.layer1.0.conv1`."""

    def __init__(self) -> None:
        self._paths: WeakKeyDictionary[Module, str] = WeakKeyDictionary()
        self._running = _Running()

    @property
    def current(self) -> str:
        running = self._running.modules
        return running[-1][1] if running else ""

    def enter(self, module: Module, _args: Any) -> None:
        if module not in self._paths:
            self._name(module)
        self._running.modules.append((module, self._paths[module]))

    def of_caller(self) -> str:
        """Return the path of the innermost module on the call stack, for code that runs without the hooks."""
        module = next(_modules_on_stack(), None)
        if module is not None and module not in self._paths:
            self._name(module)
        return "" if module is None else self._paths[module]

    def leave(self, module: Module, _args: Any, _result: Any) -> None:
        running = self._running.modules
        if running and running[-1][0] is module:
            running.pop()

    def _name(self, module: Module) -> None:
        if not self.current:
            # After `model.forward(x)` or `model.generate(x)`, a child is the first that is seen.
            owners = reversed(list(_modules_on_stack()))
            module = next((owner for owner in owners if any(child is module for child in owner.modules())), module)
        inner = module
        while isinstance(inner, _PARALLEL_WRAPPERS) or "_orig_mod" in inner._modules:
            inner = next(inner.children())
        root = f"{self.current}.{type(inner).__name__}".lstrip(".")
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
        for number in range(max(self.next_number, next_number - _TRAIL_LENGTH), next_number):
            self._sites[number % _TRAIL_LENGTH] = site if number == next_number - 1 else self._latest
        self.next_number, self._latest = next_number, site

    def site_of(self, number: int) -> Site | None:
        return self._sites[number % _TRAIL_LENGTH] if 0 < self.next_number - number <= _TRAIL_LENGTH else None


class Locator:
    """Finds the sites of one thread's operations, and of those that autograd's own threads run for it."""

    def __init__(self, modules: ModulePaths) -> None:
        self._modules = modules
        self._home = _Trail()
        self._trails = {threading.get_ident(): self._home}
        self._latest_node = -1

    def keep_up(self, node: Any) -> None:
        """Note what later operations need to know of one whose own site is not wanted."""
        if node is not None and (number := node._sequence_nr()) < _UNNUMBERED:
            self._latest_node = number
        if _next_node_number() != (self._trails.get(threading.get_ident()) or self._trail()).next_number:
            self.locate(sys._getframe(2), node)

    def locate(self, frame: FrameType | None, node: Any) -> Site:
        """`node` is the autograd node that is running, if any."""
        site = self._backward_site(frame, node) if node else _shared_site(self._modules.current, *_lines(frame))
        if _next_node_number() != self._trail().next_number:
            forward = site if torch.is_grad_enabled() else self._site_of_apply(frame, site)
            self._trail().extend(_next_node_number(), forward)
        return site

    def _trail(self) -> _Trail:
        thread = threading.get_ident()
        if thread not in self._trails:
            self._trails[thread] = _Trail()
        return self._trails[thread]

    def _backward_site(self, frame: FrameType | None, node: Any) -> Site:
        source, within = _lines(frame, stop_at_engine=True)
        if source and torch.is_grad_enabled():
            # Activation checkpointing is running the forward code again.
            return _shared_site(self._modules.current, source, within)
        trail = self._trail()
        if trail is not self._home and all(owner_of(outer.f_code.co_filename) != "engine" for outer in frames(frame)):
            trail = self._home  # The node is not of a graph that this thread built for itself.
        # The node that accumulates a gradient has no number. It runs right after the one that made the gradient.
        if (number := node._sequence_nr()) < _UNNUMBERED:
            self._latest_node = number
        site = trail.site_of(self._latest_node) or Site()
        return site._replace(within=source) if source else site

    def _site_of_apply(self, frame: FrameType | None, site: Site) -> Site:
        """For a custom `autograd.Function`, the line that applies it."""
        for outer in frames(frame):
            if owner_of(outer.f_code.co_filename) == "function":
                return _shared_site(site.module, *_lines(outer))
        return site
