"""The entry points of a device's worker. The engine names them, so they import their torch side late."""

import os
import socket
from collections.abc import Callable
from typing import Any

from pytest_accelsmoke.backends.base import Backend, Inventory
from pytest_accelsmoke.process import server
from pytest_accelsmoke.process.channel import Channel


def discover(backend: Backend, wanted: tuple[int, ...] | None) -> Inventory:
    import platform

    import torch

    server.step("listing the devices", "start")
    inventory = backend.discover(wanted)
    inventory.stack = {"torch": str(torch.__version__), "python": platform.python_version(), **inventory.stack}
    return inventory


def execute(name: str, *arguments: Any) -> Any:
    """Call a function of `execution`."""
    from pytest_accelsmoke.worker import execution

    function: Callable[..., Any] = getattr(execution, name)
    return function(*arguments)


def start_as_rank(backend: Backend, process: int, count: int) -> list[int]:
    server.step("starting the runtime", "start")
    return backend.start_as_rank(process, count)


def launch_ranks(backend: Backend) -> None:
    """Have the vendor's launcher start the ranks. Each then serves one of the channels that this worker was given."""
    backend.launch_ranks(_serve_as_rank)


def _serve_as_rank(index: int) -> None:
    channel = Channel(socket.socket(fileno=server.inherited_descriptors[index]))
    channel.send(os.getpid())
    server.serve(channel)
