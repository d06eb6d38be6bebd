"""The `accel_precision` fixture. Every pytest run imports this module, so it imports nothing heavy."""

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from pytest_accelsmoke.precision.record.recorder import Recorder


class Precision:
    """Records a part of a test. As it stands it writes summaries and watches for overflow; call it for other options.

    with accel_precision:
        train()
    assert not accel_precision.failures

    with accel_precision(reference="cpu") as recorder:
        train()
    assert not recorder.failures
    """

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._recorders: list[Recorder] = []
        self._default: Recorder | None = None

    def __call__(self, out: str | Path | None = None, **options: Any) -> "Recorder":
        """A new `Recorder`, by default with a temporary folder for its dump."""
        from pytest_accelsmoke.precision.record.recorder import Recorder

        if not options.get("compiled"):
            out, options = out or self._folder / f"dump{len(self._recorders)}", {"overflow": True, **options}
        recorder = Recorder(out, **options)
        self._recorders.append(recorder)
        return recorder

    def __getattr__(self, name: str) -> Any:
        """`start`, `stop`, `step`, `out`, `findings` and the rest are those of the default recorder."""
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._default_recorder(), name)

    def __enter__(self) -> "Recorder":
        return self._default_recorder().__enter__()

    def __exit__(self, *exception: Any) -> None:
        self._default_recorder().__exit__(*exception)

    def stop_all(self) -> None:
        for recorder in reversed(self._recorders):
            recorder.stop()

    def _default_recorder(self) -> "Recorder":
        self._default = self._default or self()
        return self._default


@pytest.fixture
def accel_precision(tmp_path_factory: pytest.TempPathFactory) -> Iterator[Precision]:
    """Records torch operations, and finds the first that overflows or is out of tolerance."""
    precision = Precision(tmp_path_factory.mktemp("precision"))
    yield precision
    precision.stop_all()
