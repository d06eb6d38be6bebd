import bz2
import gzip
import json
import lzma
import subprocess
import sys
from pathlib import Path

import pytest

from pytest_accelsmoke.cli.main import main

TIMEOUT = "[rank{0}]:[E302 ProcessGroupNCCL.cpp:616] [Rank {0}] Watchdog caught collective operation timeout: WorkNCCL"
XID = "[8812.4] NVRM: Xid (PCI:0000:3b:00): 79, pid=4410, GPU has fallen off the bus."
OUT_OF_MEMORY = "[rank41]: torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB"
LAUNCHER = "torch.distributed.elastic.multiprocessing.errors.ChildFailedError:"
SHORT_LOG = f"step 1\nstep 2\n{OUT_OF_MEMORY}\n{OUT_OF_MEMORY}\n"
HEALTHY = Path(__file__).with_name("healthy.log").read_text()


@pytest.fixture
def explain(tmp_path, capsys):
    """Runs `explain --json` on logs with these contents; gives the exit status and the findings."""

    def run(*logs):
        paths = [tmp_path / f"rank{index}.log" for index in range(len(logs))]
        for path, log in zip(paths, logs, strict=True):
            path.write_bytes(log.encode() if isinstance(log, str) else log)
        status = main(["explain", "--json", *map(str, paths)])
        return status, json.loads(capsys.readouterr().out)["findings"]

    return run


def summary(findings):
    return [(finding["code"], finding["count"], finding["line"]) for finding in findings]


@pytest.mark.parametrize(("line", "code"), [(XID, "xid-79"), (OUT_OF_MEMORY, "device-out-of-memory")])
def test_one_ranks_cause_comes_before_the_timeouts_of_63(explain, line, code):
    timeouts = [TIMEOUT.format(rank) for rank in range(63)]
    status, findings = explain("\n".join(["start", *timeouts[:40], line, *timeouts[40:], LAUNCHER]))
    assert status == 0
    assert summary(findings) == [(code, 1, 42), ("collective-timeout", 63, 2)]


@pytest.mark.parametrize(
    "log",
    [
        pytest.param(SHORT_LOG.replace("\n", "\r\n").encode("utf-8-sig"), id="bom-crlf"),
        pytest.param(SHORT_LOG.replace("\n", "\r"), id="cr"),
        pytest.param(SHORT_LOG.replace("\n", "\r\n").encode("utf-16"), id="powershell"),
        pytest.param(SHORT_LOG.encode("utf-16-be"), id="utf-16-without-bom"),
        pytest.param(b"step one, in UTF-8\n" + SHORT_LOG.partition("\n")[2].encode("utf-16-le"), id="mixed-encodings"),
        pytest.param(SHORT_LOG.replace("CUDA", "\x1b[1;31mCUDA\x1b[0m"), id="colours"),
        pytest.param(SHORT_LOG.encode().replace(b"step", b"\xff\xc3 step").replace(b"GiB", b"\x80"), id="invalid"),
        pytest.param(bytes(4096) + SHORT_LOG.encode(), id="truncated-while-open"),
        pytest.param(SHORT_LOG.upper(), id="capitals"),
        pytest.param(SHORT_LOG.replace("step 2", "\r 10%|#\r 20%|##"), id="progress-bar"),
        pytest.param(gzip.compress(SHORT_LOG.encode()), id="gzip"),
        pytest.param(gzip.compress(SHORT_LOG.encode("utf-16")), id="gzip-of-utf-16"),
        pytest.param(bz2.compress(SHORT_LOG.encode()), id="bzip2"),
        pytest.param(lzma.compress(SHORT_LOG.encode()), id="xz"),
        pytest.param(
            "\n".join(json.dumps({"log": f"  raise OSError(\n\x1b[31m{line}\n"}) for line in SHORT_LOG.splitlines()),
            id="json",
        ),
    ],
)
def test_log_is_read_as_it_comes(explain, log):
    assert summary(explain(log)[1]) == [("device-out-of-memory", 2, 3)]


def test_line_numbers_and_counts_run_on_across_blocks(explain):
    steps = "step 1 | loss 2.5 | tokens per second 1234\n" * 10_000
    assert summary(explain(steps + SHORT_LOG + steps + SHORT_LOG)[1]) == [("device-out-of-memory", 4, 10_003)]


def test_several_logs_are_folded_and_the_file_is_named(explain):
    _, findings = explain(TIMEOUT.format(0), TIMEOUT.format(1), SHORT_LOG)
    assert summary(findings) == [("device-out-of-memory", 2, 3), ("collective-timeout", 2, 1)]
    assert findings[0]["file"].endswith("rank2.log")


@pytest.mark.parametrize("log", [HEALTHY, ""], ids=["warnings", "empty"])
def test_healthy_log_has_no_cause(explain, log):
    assert explain(log) == (1, [])


@pytest.mark.parametrize(
    ("log", "line", "text"),
    [
        ("KeyError: 'a'\nstep 2\nValueError: no such split\nbye\n", 3, "ValueError: no such split"),
        (f"ValueError: no such split\n{LAUNCHER}\nERROR: job failed\n", 1, "ValueError: no such split"),
        ("step 1\nFATAL the licence has expired\nbye\n", 2, "FATAL the licence has expired"),
        ("KeyError: 'a'\n" + "step\n" * 200 + "error: no licence\n", 202, "error: no licence"),
    ],
    ids=["last", "under-a-launcher", "no-exception", "long-after-an-exception"],
)
def test_unknown_error_is_reported_with_its_last_error_line(explain, log, line, text):
    status, (finding, *_) = explain(log)
    assert status == 1
    assert (finding["code"], finding["blame"], finding["line"]) == ("unknown-error", "unknown", line)
    assert finding["message"] == f"unknown error: {text}"


def test_unknown_exception_leads_only_if_it_came_before_the_symptoms(explain):
    error, timeout = "[rank3]: KeyError: 'labels'", TIMEOUT.format(0)
    _, findings = explain(f"{error}\n{timeout}\nRuntimeError: cleaning up failed\n")
    assert summary(findings) == [("unknown-error", 1, 1), ("collective-timeout", 1, 2)]
    assert summary(explain(f"{timeout}\n{error}\n")[1]) == [("collective-timeout", 1, 1), ("unknown-error", 1, 2)]


@pytest.mark.parametrize(
    ("before", "after", "code"),
    [
        ("", "NVRM: Xid (PCI:0000:3b:00): 31, pid=79, name=python, MMU Fault", "xid-31"),
        ("", OUT_OF_MEMORY, "device-out-of-memory"),
        ("[rank41]: RuntimeError: CUDA error: unspecified launch failure", "", "kernel-launch-failure"),
        ("[rank41]: ZeroDivisionError: division by zero", "", "unknown-error"),
    ],
)
def test_the_end_of_a_hung_job_does_not_hide_its_cause(explain, before, after, code):
    aftermath = ["srun: error: gpu3: task 3: Killed", "*** JOB 12 ON gpu1 CANCELLED AT 10:00 DUE TO TIME LIMIT ***"]
    _, findings = explain("\n".join([before, *map(TIMEOUT.format, range(63)), *aftermath, after]))
    assert findings[0]["code"] == code


def test_a_launchers_report_alone_is_no_cause(explain):
    status, findings = explain(LAUNCHER)
    assert (status, summary(findings)) == (1, [("rank-failed", 1, 1)])


def test_listed_keys_give_the_cause_of_a_failed_load(explain):
    status, findings = explain(
        "RuntimeError: Error(s) in loading state_dict for Net:\n"
        '\tMissing key(s) in state_dict: "conv.weight", "conv.bias". \n'
        '\tUnexpected key(s) in state_dict: "module.conv.weight", "module.conv.bias". \n'
    )
    assert (status, [finding["code"] for finding in findings]) == (0, ["key-prefix"])


def test_what_precedes_the_damage_in_a_gzip_is_explained(explain):
    assert summary(explain(gzip.compress(SHORT_LOG.encode())[:-6])[1]) == [("device-out-of-memory", 2, 3)]


@pytest.mark.parametrize(
    ("content", "message"),
    [(None, "cannot read"), (b"\x1f\x8b\x08garbage", "cut short or damaged"), (b"\x28\xb5\x2f\xfd", "zstdcat")],
)
def test_unusable_input_is_one_line_and_exit_4(tmp_path, capsys, content, message):
    path = tmp_path / "job.log"
    if content:
        path.write_bytes(content)
    assert main(["explain", str(path)]) == 4
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line


def test_text_report_is_safe_for_a_terminal(tmp_path, capsys):
    path = tmp_path / "job.log"
    path.write_text(f"start\n\x1b]0;title\x07\x08{XID}\n")
    assert main(["explain", str(path)]) == 0
    output = capsys.readouterr().out
    assert output.startswith("FAIL Xid 79, GPU has fallen off the bus: ")
    assert "seen: 1 time, first on line 2" in output
    assert output.replace("\n", "").isprintable()


def test_piped_gzip_is_explained_without_torch_or_numpy():
    command = [sys.executable, "-X", "importtime", "-m", "pytest_accelsmoke", "explain"]
    result = subprocess.run(command, input=gzip.compress(SHORT_LOG.encode()), capture_output=True, check=True)
    assert b"[device-out-of-memory, environment]" in result.stdout
    imported = {line.rpartition(b"|")[2].strip() for line in result.stderr.splitlines()}
    assert b"argparse" in imported
    assert not imported & {b"torch", b"numpy", b"pytest"}
