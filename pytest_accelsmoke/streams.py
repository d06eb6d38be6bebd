"""Standard streams that cannot fail, for the commands whose verdict must outlive a full disk or a closed pipe."""

import io
import os
import sys
from typing import Any


class _Unfailing(io.FileIO):
    def write(self, data: Any) -> int:
        try:
            return super().write(data) or len(data)
        except OSError:
            return len(data)


def protect_streams() -> None:
    """Make stdout and stderr drop what they cannot write. A stream that a program has put there is left alone."""
    while (spare := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(spare, True)  # Left closed, the number would go to the next file that is opened.
    os.close(spare)
    for number, name in enumerate(("stdout", "stderr"), 1):
        stream = getattr(sys, name)
        if stream is None or stream is getattr(sys, f"__{name}__"):
            raw = _Unfailing(number, "w", closefd=False)
            safe = io.TextIOWrapper(
                io.BufferedWriter(raw), stream and stream.encoding, "backslashreplace", line_buffering=True
            )
            setattr(sys, name, safe)
