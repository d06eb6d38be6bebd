"""Daemon threads with results. A pool's threads are joined at exit, which a stuck worker would prevent."""

import threading
from collections.abc import Callable, Iterable
from typing import Any, Generic, TypeVar

T = TypeVar("T")
A = TypeVar("A")


class Task(Generic[T]):
    def __init__(self, function: Callable[..., T], *arguments: Any) -> None:
        self._value: T
        self._error: BaseException | None = None
        self._finished = threading.Event()
        threading.Thread(target=self._run, args=(function, arguments), daemon=True).start()

    def wait(self, seconds: float | None = None) -> bool:
        return self._finished.wait(seconds)

    def result(self) -> T:
        self.wait()
        if self._error is not None:
            raise self._error
        return self._value

    def _run(self, function: Callable[..., T], arguments: tuple[Any, ...]) -> None:
        try:
            self._value = function(*arguments)
        except BaseException as error:
            self._error = error
        self._finished.set()


def in_parallel(function: Callable[[A], T], items: Iterable[A]) -> list[T]:
    tasks = [Task(function, item) for item in items]
    return [task.result() for task in tasks]
