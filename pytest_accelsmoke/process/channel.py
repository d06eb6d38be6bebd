"""Messages between the engine and a worker, over a private socket pair."""

import pickle
import socket
import struct
import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from pytest_accelsmoke.analysis.observations import Waits

_LENGTH = struct.Struct("!Q")
_MOST_DESCRIPTORS = 200


class Call(NamedTuple):
    function: Callable[..., Any]
    arguments: tuple[Any, ...]


class Fork(NamedTuple):
    """Start a child that serves the first descriptor sent with this message, and keeps the others."""

    log_stem: str
    variables: dict[str, str | None]


class Returned(NamedTuple):
    value: Any


class Raised(NamedTuple):
    """An exception as text, since a vendor's exception class cannot be imported in the engine."""

    kinds: tuple[str, ...]
    text: str
    traceback: str
    details: dict[str, Any]


class Step(NamedTuple):
    """What the worker does next. A long check that is still advancing restarts its clock."""

    name: str
    waits: Waits
    restarts_clock: bool


class Partial(NamedTuple):
    """One of several results of a call. It restarts the clock."""

    value: Any


class Pulse(NamedTuple):
    """Sent by a second thread while a rank may be waiting for its peers."""

    collectives_started: int


class Channel:
    def __init__(self, endpoint: socket.socket) -> None:
        self._socket = endpoint
        self._sending = threading.Lock()
        self.descriptors: list[int] = []

    def fileno(self) -> int:
        return self._socket.fileno()

    def send(self, message: object, descriptors: Sequence[int] = ()) -> None:
        body = pickle.dumps(message)
        with self._sending:
            if descriptors:
                socket.send_fds(self._socket, [_LENGTH.pack(len(body))], descriptors)
                self._socket.sendall(body)
            else:
                self._socket.sendall(_LENGTH.pack(len(body)) + body)

    def receive(self) -> Any:
        """The next message, with its descriptors left in `descriptors`. EOFError once the other side has gone."""
        try:
            header, self.descriptors, _, _ = socket.recv_fds(self._socket, _LENGTH.size, _MOST_DESCRIPTORS)
            (length,) = _LENGTH.unpack(header + self._read(_LENGTH.size - len(header)))
            body = self._read(length)
        except OSError as error:
            raise EOFError from error
        return pickle.loads(body)

    def close(self) -> None:
        self._socket.close()

    def _read(self, size: int) -> bytes:
        data = bytearray()
        while len(data) < size:
            chunk = self._socket.recv(min(size - len(data), 1 << 20))
            if not chunk:
                raise EOFError
            data += chunk
        return bytes(data)
