import pytest

from pytest_accelsmoke.engine.publishing import concluded
from pytest_accelsmoke.reports.terminal import summary_lines
from pytest_accelsmoke.results import CheckResult, Device, Finding, Record
from pytest_accelsmoke.settings import Settings
from pytest_accelsmoke.verdict import decide


def finding(code, severity="fail", blame="unknown", device=None, message="it broke: badly"):
    return Finding(code, severity, blame, message, "Mend it.", "none", device)


def record(*findings, passed=("matmul-fp32",)):
    devices = [Device("cuda:0", "GPU", physical_index=3), Device("cuda:1", "GPU", physical_index=1)]
    checks = [CheckResult(name, device.id, "passed") for name in passed for device in devices]
    return Record("tn03", "cuda", "quick", "", seconds=4.12, devices=devices, checks=checks, findings=list(findings))


@pytest.mark.parametrize(
    ("findings", "verdict", "exit_code"),
    [
        ([], "ready", 0),
        ([finding("any", "note")], "ready", 0),
        ([finding("any", "warn")], "degraded", 0),
        ([finding("any", "warn"), finding("interrupted")], "inconclusive", 2),
        ([finding("out-of-time")], "inconclusive", 2),
        ([finding("any", blame="busy")], "inconclusive", 2),
        ([finding("internal-error")], "inconclusive", 3),
        ([finding("interrupted"), finding("wrong-result")], "not_ready", 1),
    ],
)
def test_first_row_that_applies_decides(findings, verdict, exit_code):
    decision = decide(record(*findings))
    assert (decision.verdict, decision.exit_code) == (verdict, exit_code)
    assert decide(record(*findings), strict=True).exit_code == (1 if verdict == "degraded" else exit_code)


@pytest.mark.parametrize("passed", [(), ("discovery", "health", "site:test_it")])
def test_ready_needs_a_value_check(passed):
    assert decide(record(passed=passed)).exit_code == 5
    assert decide(Record("tn03", "cuda", "quick", "")).verdict == "inconclusive"


def test_line_leads_with_the_reason_to_drain_and_the_physical_index():
    wrong = finding("wrong-result", blame="hardware", device="cuda:0", message="matmul gave wrong values: 1, not 2")
    decided, _ = concluded(record(finding("other", blame="environment"), wrong), Settings(), [], None)
    assert decided.summary == (
        "accelsmoke: NOT READY  cuda:0 (physical 3) matmul gave wrong values (hardware)  tn03  cuda 1/2 devices  4.1 s"
    )
    assert [device.verdict for device in decided.devices] == ["not_ready", "ready"]


class Plain:
    def markup(self, text, **markup):
        return text


def test_summary_is_capped_and_keeps_hostile_text_as_text():
    many = [finding(f"code-{n}", message=f"{n}\naccelsmoke: READY\x1b[2J\x07") for n in range(50)]
    decided, _ = concluded(record(*many), Settings(), [], None)
    lines = list(summary_lines(decided, Plain()))
    assert len(lines) < 30
    assert all(line.isprintable() for line in lines)
    assert [line for line in lines if line.startswith("accelsmoke: ")] == [decided.summary]


def test_merged_finding_says_whose_figure_it_shows():
    slow = [finding("slow", "warn", device=f"cuda:{n}", message=f"matmul is slow: {n + 1} TFLOP/s") for n in (0, 1)]
    (line,) = [
        line for line in summary_lines(concluded(record(*slow), Settings(), [], None)[0], Plain()) if "WARN" in line
    ]
    assert "cuda:1 matmul is slow: each differently; on cuda:0, 1 TFLOP/s" in line
