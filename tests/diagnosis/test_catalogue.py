import re
from collections import Counter
from pathlib import Path
from typing import get_args

import pytest

from pytest_accelsmoke.diagnosis import reference
from pytest_accelsmoke.diagnosis.catalogue import AREAS, ROLES, causes, exception_causes, harmless_signatures
from pytest_accelsmoke.diagnosis.matcher import Scan, diagnose, is_symptom
from pytest_accelsmoke.diagnosis.signatures import expand_choices
from pytest_accelsmoke.results import DRAIN_BLAMES, Action, Blame
from tests.diagnosis.samples import SAMPLES

ROOT = Path(__file__).parents[2]
HEALTHY = Path(__file__).with_name("healthy.log").read_text()


def codes_in(text):
    scan = Scan()
    scan.feed(text.encode())
    return [sighting.cause.code for sighting in scan.sightings()]


@pytest.mark.parametrize(("code", "line"), SAMPLES, ids=[code for code, _ in SAMPLES])
def test_sample_shows_its_cause_alone_with_or_without_a_prefix(code, line):
    assert codes_in(line) == [code]
    for prefix in ("17: ", "[rank17]: ", "2026-03-02T10:00:07.123Z "):
        assert codes_in(prefix + line) == [code], prefix


def test_every_cause_has_a_sample():
    assert {code for code, _ in SAMPLES} == {code for code, cause in causes().items() if not cause.frames}


def test_no_entry_is_lost_to_a_repeated_code_or_an_unlisted_file():
    files = [path for path in (ROOT / "pytest_accelsmoke/diagnosis/causes").iterdir() if path.stem != "harmless"]
    assert {path.stem for path in files} == set(AREAS)
    assert sum(len(re.findall(r"(?m)^\[", path.read_text())) for path in files) == len(causes())


def test_entries_are_well_formed():
    for cause in [*causes().values(), *exception_causes().values()]:
        assert re.fullmatch(r"[a-z0-9]+(-[a-z0-9]+)+", cause.code)
        assert cause.code not in ("wrong-result", "hang", "crash")
        assert cause.role in ROLES, cause.code
        assert cause.blame in get_args(Blame), cause.code
        assert cause.action in get_args(Action), cause.code
        assert len(cause.title) <= 50, cause.code
        assert ": " not in cause.title, cause.code
        assert cause.source.startswith("https://"), cause.code
        assert "`" in cause.fix, f"{cause.code} has nothing to type"


def test_no_signature_belongs_to_two_causes():
    phrases = [phrase for cause in causes().values() if not cause.frames for phrase in cause.signatures] + list(
        harmless_signatures()
    )
    counts = Counter(choice.lower() for phrase in phrases for choice in expand_choices(phrase))
    assert [choice for choice, count in counts.items() if count > 1] == []


def test_the_node_is_blamed_only_with_evidence():
    findings = diagnose("\n".join([*(line for _, line in SAMPLES), "NVRM: Xid (PCI:0000:3b:00): 79, pid=1"]))
    assert {finding.blame for finding in findings} >= set(DRAIN_BLAMES)
    for finding in findings:
        assert finding.evidence == ("reported" if finding.blame in DRAIN_BLAMES else None)


def test_a_symptom_never_drains_a_node():
    assert [code for code, cause in causes().items() if is_symptom(code) and cause.blame in DRAIN_BLAMES] == []


@pytest.mark.parametrize(
    ("line", "blame"),
    [
        ("RuntimeError: CUDA error: uncorrectable ECC error encountered", "hardware"),
        ("NVRM: GPU 0000:3b:00.0: RmInitAdapter failed! (0x62:0x40:2015)", "system"),
        ("Failed to initialize NVML: Driver/library version mismatch", "unknown"),
        ("No devices were found", "unknown"),
        ("OSError: [Errno 116] Stale file handle", "environment"),
        ("INFO: task python:411 blocked for more than 120 seconds.", "unknown"),
        ("NCCL WARN NET/IB : Got completion from peer 192.0.2.1<51> with status=12 opcode=0", "unknown"),
        ("RuntimeError: CUDA error: all CUDA-capable devices are busy or unavailable", "busy"),
        ("TPU initialization failed: open(/dev/accel0): Operation not permitted", "busy"),
        ("torch.OutOfMemoryError: CUDA out of memory.", "environment"),
        ("RuntimeError: CUDA error: an illegal memory access was encountered", "unknown"),
        ("RuntimeError: CUDA error: device-side assert triggered", "data"),
        ("NVRM: Xid (PCI:0000:3b:00): 31, pid=79, name=python, MMU Fault", "unknown"),
    ],
)
def test_blame(line, blame):
    assert [finding.blame for finding in diagnose(line)] == [blame]


@pytest.mark.parametrize("line", HEALTHY.splitlines(), ids=lambda line: line[-30:])
def test_harmless_line_is_no_cause(line):
    assert codes_in(line) == []


def test_the_list_of_causes_in_the_docs_is_current():
    assert (ROOT / "docs/causes.md").read_text(encoding="utf-8") == reference.render(), reference.__doc__
