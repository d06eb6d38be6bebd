"""The sample lines of `samples.txt` and `exception_samples.txt`, as (code, line)."""

from pathlib import Path


def _samples(name):
    lines = Path(__file__).with_name(name).read_text(encoding="utf-8").splitlines()
    return [tuple(line.split(": ", 1)) for line in lines if line and not line.startswith("#")]


SAMPLES = _samples("samples.txt")
EXCEPTION_SAMPLES = _samples("exception_samples.txt")
