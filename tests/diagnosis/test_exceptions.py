"""The entries in `exceptions/` give a leading error its cause and cure, and leave the order of exceptions alone."""

import re
from pathlib import Path
from types import SimpleNamespace

import pytest

from pytest_accelsmoke.diagnosis import catalogue
from pytest_accelsmoke.diagnosis.catalogue import EXCEPTION_AREAS, causes, exception_causes
from pytest_accelsmoke.diagnosis.matcher import diagnose
from pytest_accelsmoke.diagnosis.signatures import expand_choices
from pytest_accelsmoke.wrapper.verdict import judged
from tests.diagnosis.logs import STEPS, explained, lead, timeout, torchrun, traceback
from tests.diagnosis.samples import EXCEPTION_SAMPLES

SHAPES = "RuntimeError: mat1 and mat2 shapes cannot be multiplied (8x4 and 5x2)"


@pytest.mark.parametrize(("code", "line"), EXCEPTION_SAMPLES, ids=[code for code, _ in EXCEPTION_SAMPLES])
def test_sample_is_described(code, line):
    frames = exception_causes()[code].frames
    library = (
        f"{expand_choices(frames[0])[0]}/core.py".replace(" ... ", "/") if frames else "torch/nn/modules/module.py"
    )
    is_exception = re.match(r"[\w.]+: ", line) and not line.startswith(("error", "train.py"))
    assert lead(traceback(line, library=library) if is_exception else line).finding.code == code


def test_every_entry_has_a_sample_a_code_of_its_own_and_no_blame_for_the_node():
    entries = exception_causes()
    files = list((Path(catalogue.__file__).parent / "exceptions").iterdir())
    assert {path.stem for path in files} == set(EXCEPTION_AREAS)
    assert sum(len(re.findall(r"(?m)^\[", path.read_text())) for path in files) == len(entries)
    assert {code for code, _ in EXCEPTION_SAMPLES} == set(entries)
    assert not set(entries) & set(causes())
    assert {(cause.role, cause.blames_node) for cause in entries.values()} == {("root", False), ("broad", False)}
    phrases = [phrase for cause in entries.values() for phrase in cause.signatures]
    assert len(phrases) == len(set(phrases))


def test_described_error_keeps_its_rank_and_its_source_line():
    first, second = explained(timeout(0) + traceback(SHAPES, "[rank3]: ") + torchrun(3)).entries
    assert (first.finding.code, first.ranks, first.hosts) == ("tensor-shapes-differ", (3,), ("n07",))
    assert first.finding.message.endswith(f"{SHAPES} (at /job/data.py, line 58: rows = table[name])")
    assert second.finding.code == "collective-timeout"


def test_last_line_of_a_run_quotes_the_described_error():
    verdict = judged(SimpleNamespace(status=1, stalled_for=None), [lead(traceback(SHAPES))], {}, None)
    assert verdict.line.startswith(f"the job's fault: the shapes of two tensors do not fit: {SHAPES}, at /job/data.py")


def test_described_error_does_not_pass_an_earlier_unknown_one():
    log = traceback("KeyError: 'labels'", "[rank1]: ") + traceback(SHAPES, "[rank0]: ")
    assert [entry.finding.code for entry in explained(log).entries] == ["unknown-error", "tensor-shapes-differ"]


def test_described_error_line_leads_over_the_symptoms_and_not_over_an_exception():
    line = "LLVM ERROR: Cannot select: intrinsic %llvm.nvvm.shfl.sync.bfly.i32\n"
    assert lead(line + timeout(0)).finding.code == "triton-gpu-unsupported"
    assert lead(line + traceback(SHAPES)).finding.code == "tensor-shapes-differ"


def test_survived_error_stays_survived_and_the_readiness_run_does_not_see_these():
    assert explained(traceback(SHAPES, first="try_batch") + STEPS).entries == []
    assert diagnose(SHAPES) == []


@pytest.mark.parametrize(
    ("error", "code"),
    [
        (
            "ValidationError: 1 validation error for X\n  Value error, LoRA is greater than max_lora_rank",
            "lora-not-servable",
        ),
        ("ModuleNotFoundError: No module named 'pkg_resources'", "setuptools-part-removed"),
        ("ModuleNotFoundError: No module named 'yaml'", "package-missing"),
        ("RuntimeError: CUDA error: an illegal memory access was encountered", "illegal-memory-access"),
        ("AttributeError: 'NoneType' object has no attribute 'shape'", "unknown-error"),
        ("KeyError: 'labels'\nuploading the log: Read timed out", "unknown-error"),
        ("ValueError: 7 should be divisible by 2", "unknown-error"),
    ],
    ids=["detail", "root-over-broad", "broad", "broad-over-broad", "unless", "unrelated-line", "other-frames"],
)
def test_only_a_closer_entry_is_taken(error, code):
    assert lead(traceback(error)).finding.code == code


BUILD = "subprocess.CalledProcessError: Command '['/usr/bin/gcc', '/tmp/t/main.c']' returned non-zero exit status 1."
NO_HEADER = "/tmp/t/main.c:2:10: fatal error: numa.h: No such file or directory\n"
BAD_CODE = '/tmp/t/ops.cu(31): error: identifier "half4" is undefined\n'


@pytest.mark.parametrize(
    ("log", "code", "shown"),
    [
        (NO_HEADER + traceback(BUILD), "header-missing", NO_HEADER),
        (BAD_CODE + NO_HEADER + traceback(BUILD), "compile-cpp-failed", BAD_CODE),
        (
            traceback("RuntimeError: Error building extension 'ops':\n" + "[1/2] nvcc -c ops.cu\n" * 4 + BAD_CODE),
            "extension-build-failed",
            BAD_CODE,
        ),
        (NO_HEADER + STEPS + traceback(BUILD), "compile-cpp-failed", BUILD),
        (NO_HEADER + traceback(SHAPES), "tensor-shapes-differ", SHAPES),
    ],
    ids=["before", "first-of-two", "among-details", "survived", "no-build"],
)
def test_failed_build_shows_the_compilers_first_error(log, code, shown):
    first = lead(log)
    assert (first.finding.code, first.count) == (code, 1)
    assert shown.strip() in first.finding.message


def test_librarys_exception_leads_over_the_servers_report():
    error = traceback("RuntimeError: NPU function error: aclrtOpen(), error code is 507022")
    assert lead("EngineCore failed to start.\n" + error).finding.code == "ascend-error"


@pytest.mark.parametrize(
    ("before", "number", "is_first"),
    [("", 1, True), ("", 9, False), (STEPS, 1, False)],
    ids=["first", "later", "group"],
)
def test_timeout_in_the_first_collective_points_at_the_links(before, number, is_first):
    finding = lead(before + timeout(0, number) + timeout(1, number)).finding
    assert (finding.code, finding.blame) == ("collective-timeout", "unknown")
    assert finding.fix.startswith("It was the first collective") == is_first
