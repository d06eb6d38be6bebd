import json
import subprocess
import sys
import textwrap
from pathlib import Path

import torch

from pytest_accelsmoke.cli.main import main
from pytest_accelsmoke.precision import Recorder
from pytest_accelsmoke.precision.dump import RankReader
from pytest_accelsmoke.precision.record.dispatch import current_sessions
from pytest_accelsmoke.precision.record.storages import KNOWS_SHARING
from tests.precision import resnet
from tests.running import environment

RESNET = Path(resnet.__file__)


def planted_line(name, path=RESNET):
    """`file:line` of the line marked `# planted: NAME`."""
    lines = Path(path).read_text().splitlines()
    (number,) = [number for number, line in enumerate(lines, 1) if line.endswith(f"# planted: {name}")]
    return f"{path}:{number}"


def operations(dump, folder="rank0"):
    return list(RankReader(Path(dump, folder)).operations())


def record(dump, work, **options):
    with Recorder(dump, **options):
        work()
    return dump


def findings_of(work, **options):
    with Recorder(**options) as recorder:
        work()
    return recorder.failures


def overflows_on_both_paths(work, overflow):
    """The failures of `work`, which must be the same at the start of a run and once the fast path is in use."""

    def after_a_warm_up():
        torch.ones(2, 2) @ torch.ones(2, 2)
        assert current_sessions()[0].fast_step == 0 or not KNOWS_SHARING
        work()

    torch.manual_seed(0)
    slow = findings_of(work, overflow=overflow)
    torch.manual_seed(0)
    fast = findings_of(after_a_warm_up, overflow=overflow)
    assert [finding.message for finding in fast] == [finding.message for finding in slow]
    return slow


def write_script(folder, source, name="train.py"):
    path = Path(folder, name)
    path.write_text(textwrap.dedent(source))
    return path


def run_command(*arguments, variables=None, python_path=(), launcher=()):
    """`accelsmoke precision run --json ...` in a process of its own. The result has the JSON as `report`."""
    command = [sys.executable, *launcher, "-m", "pytest_accelsmoke", "precision", "run", "--json", *map(str, arguments)]
    variables = {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1", **(variables or {})}
    result = subprocess.run(
        command, env=environment(variables, python_path), capture_output=True, text=True, timeout=180
    )
    result.report = json.loads(result.stdout) if result.stdout else None
    return result


def compare_command(capsys, *arguments):
    status = main(["precision", "compare", "--json", *map(str, arguments)])
    output = capsys.readouterr()
    return status, json.loads(output.out) if output.out else output.err
