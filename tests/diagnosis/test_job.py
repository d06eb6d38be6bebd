"""`explain` reads a job: who failed first, what the job survived, and where the cause is."""

import json
import resource
import subprocess
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pytest_accelsmoke.cli.main import main
from pytest_accelsmoke.diagnosis.catalogue import causes
from pytest_accelsmoke.results import DRAIN_BLAMES
from tests.diagnosis.logs import STEPS, explained, lead, prefixed, timeout, torchrun, traceback
from tests.shared_data import shared_data

OWN = "KeyError: 'labels'"
FULL = "torch.OutOfMemoryError: CUDA out of memory."
ECC = "RuntimeError: CUDA error: uncorrectable ECC error encountered"
CLOSED = "RuntimeError: [gloo/transport/tcp/pair.cc:534] Connection closed by peer [192.0.2.1]:4411"
RETRIES = "n01:40:43 [3] net_ib.cc:1698 NCCL WARN NET/IB : Got completion from peer 192.0.2.1<51> with status=12\n"
PORT = "{}:40:43 [3] net_ib.cc:93 NCCL WARN NET/IB : Got async event : port error\n"
XID = "NVRM: Xid (PCI:0000:3b:00): 79, pid=4410, GPU has fallen off the bus.\n"
LINK = "\nDuring handling of the above exception, another exception occurred:\n\n"


def place(entry):
    return entry.finding.code, list(entry.ranks), list(entry.hosts)


@pytest.mark.parametrize(
    "later",
    [
        RETRIES,
        timeout(0),
        traceback(CLOSED, "[rank0]: "),
        traceback("OSError: [Errno 116] Stale file handle", "[rank0]: "),
        traceback("RuntimeError: CUDA error: uncorrectable NVLink error detected", "[rank0]: "),
        "srun: error: n01: task 0: Killed\n",
    ],
    ids=["retries", "timeout", "closed", "root-cause", "nvlink", "killed"],
)
def test_own_exception_leads_with_its_source_line_and_nothing_drains(later):
    entries = explained(STEPS + traceback(OWN, "[rank11]: ") + later + torchrun(11, local_rank=3)).entries
    assert place(entries[0]) == ("unknown-error", [11], ["n07"])
    assert "KeyError: 'labels' (at /job/data.py, line 58: rows = table[name])" in entries[0].finding.message
    assert not {entry.finding.blame for entry in entries} & set(DRAIN_BLAMES)


@pytest.mark.parametrize("earlier", [RETRIES, timeout(0), traceback(CLOSED, "[rank0]: ")], ids=range(3))
def test_own_exception_leads_though_its_node_was_printed_last(earlier):
    assert place(lead(earlier + traceback(OWN, "[rank11]: "))) == ("unknown-error", [11], [])


@pytest.mark.parametrize(
    ("prefix", "ranks", "hosts"),
    [
        ("[rank3]: ", [3], []),
        ("3: ", [3], []),
        ("1: [rank9]: ", [9], []),
        ("[default3]:", [3], []),
        ("[1,3]<stderr>:", [3], []),
        ("gpu07: [rank3]: ", [3], ["gpu07"]),
        ("(VllmWorker rank=3 pid=7) ERROR 09-03 03:02:37 [executor.py:522] ", [3], []),
        ("(Worker_TP3 pid=7) ", [3], []),
        ("(Actor pid=7, ip=192.0.2.5) ", [], ["192.0.2.5"]),
        ("[pod/trainer-1/main] 2026-03-02T10:00:07.1Z ", [], ["trainer-1"]),
        ("Mar  2 10:00:07 gpu07 python[7]: ", [], ["gpu07"]),
        ("[1,mpirank:3,algo-1]<stderr>:", [3], ["algo-1"]),
        ("trainer/0 [3]:", [3], []),
        ("[2026-03-02 10:00:07 TP3] ", [3], []),
        ("<our launcher> ", [], []),
        ("<our launcher>:", [], []),
    ],
)
def test_prefixes_give_the_rank_and_the_host(prefix, ranks, hosts):
    entry = lead(traceback(OWN, prefix))
    assert place(entry) == ("unknown-error", ranks, hosts)
    assert str(entry.frame) == "/job/data.py, line 58: rows = table[name]"


@pytest.mark.parametrize("error", ["urllib3.exceptions.OddError: no", "sqlite3.OddError: no", "cv2.error: no"])
def test_exception_of_a_package_with_a_digit_is_no_host(error):
    entry = lead(traceback(error))
    assert (place(entry), entry.frame.line) == (("unknown-error", [], []), 58)


@pytest.mark.parametrize(
    "carrier",
    [
        "ray.exceptions.RayTaskError(KeyError): ray::Worker.step() (pid=7, ip=192.0.2.5)",
        "CheckpointException: CheckpointException ranks:dict_keys([3])\nTraceback (most recent call last): (RANK 3)",
    ],
    ids=["ray", "checkpoint"],
)
def test_exception_that_carries_another_process_shows_that_ones_error(carrier):
    entry = lead(traceback(carrier) + f'  File "/job/worker.py", line 4, in step\n    batch[key]\n{OWN}\n')
    assert f"{OWN} (at /job/worker.py, line 4: batch[key])" in entry.finding.message


def test_traceback_of_a_notebook_gives_its_line():
    header = "KeyError          Traceback (most recent call last)\n"
    cell = "Cell In[3], line 5\n      4 x = 1\n----> 5 model(x)\n\n"
    library = "File /venv/site-packages/torch/module.py:9, in Module.call(self)\n-> 9     return inner()\n\n"
    assert str(lead(header + cell + library + OWN).frame) == "Cell In[3], line 5: model(x)"


def test_interleaved_tracebacks_are_kept_apart():
    own, closed = traceback(OWN, "[rank1]: "), traceback(CLOSED, "[rank0]: ").replace("data.py", "sync.py")
    mixed = "".join(a + b for a, b in zip(closed.splitlines(True), own.splitlines(True), strict=True))
    first, second = explained(mixed).entries
    assert (place(first), first.frame.file) == (("unknown-error", [1], []), "/job/data.py")
    assert place(second) == ("peer-closed-connection", [], [])


@pytest.mark.parametrize(
    ("first", "second", "text"),
    [(OWN, CLOSED, OWN), (CLOSED, OWN, CLOSED), (FULL, OWN, FULL), (OWN, "ValueError: no column", "ValueError")],
)
def test_the_telling_exception_of_a_chain_is_shown(first, second, text):
    assert text in lead(traceback(first) + LINK + traceback(second)).finding.message.partition(" (at")[0]


@pytest.mark.parametrize(
    ("code", "error", "library"),
    [
        ("compile-cache-shared", "OSError: [Errno 116] Stale file handle", "triton/runtime/cache.py"),
        ("compile-cache-shared", "FileNotFoundError: [Errno 2] No such file", "torch/_inductor/codecache.py"),
        (
            "worker-function-unimportable",
            "AttributeError: Can't get attribute 'f' on <module '__main__'>",
            "multiprocessing/spawn.py",
        ),
        ("tpu-chips-uncounted", "ValueError: max_workers must be greater than 0", "torch_xla/_internal/pjrt.py"),
        ("helper-process-gone", "EOFError", "multiprocessing/connection.py"),
    ],
)
def test_frames_decide_between_causes(code, error, library):
    assert lead(traceback(error, library=library)).finding.code == code
    assert lead(traceback(error)).finding.code != code


def test_stack_of_a_fatal_signal_decides_too():
    crash = (
        'Fatal Python error: Floating point exception\n\nStack (most recent call first):\n  File "{}", line 1 in f\n'
    )
    assert lead(crash.format("/torch/nn/modules/linear.py")).finding.code == "cublas-divides-by-zero"
    assert lead(crash.format("/job/data.py")).finding.code == "arithmetic-trap"
    assert sum(bool(cause.frames) for cause in causes().values()) == 5, "each such entry needs a case here"


def test_detail_line_decides_and_both_lines_are_shown():
    error = "RuntimeError: ACL stream synchronize failed, error code:507015"
    entry = lead(traceback(f"{error}\nEZ9999: Inner Error!\n  execute failed, fault kernel_name=GatherV2_5c"))
    assert (entry.finding.code, entry.details[0]) == ("npu-index-out-of-range", error)
    entry = lead(traceback("DistBackendError: NCCL error in: x.cpp\nncclInternalError: failed.\nLast error:\nBad rail"))
    assert entry.details[0] == "Bad rail"


def test_message_before_a_launchers_report_leads():
    entry = lead(STEPS + "The licence ran out.\nGiving up.\n" + torchrun(2, -6))
    assert place(entry) == ("unknown-error", [2], ["n07"])
    assert "The licence ran out." in f"{entry.finding.message} {entry.details}"


def test_error_line_leads_over_the_cancellation_after_it():
    entry = lead("UCX  ERROR no rail left\nslurmstepd: error: *** JOB 150 ON n01 CANCELLED AT 10:00 ***\n")
    assert entry.finding.message == "unknown error: UCX ERROR no rail left"


@pytest.mark.parametrize("line", ["{}: [8812.4] " + XID, "Mar  2 10:00:07 {} kernel: " + XID, PORT], ids=range(3))
def test_all_faulty_hosts_are_listed_even_among_many_repeats(line):
    entry = lead(line.format("gpu1") * 17_000 + line.format("gpu2") + STEPS * 12_000 + line.format("gpu3"))
    assert (entry.hosts, entry.finding.evidence) == (("gpu1", "gpu2", "gpu3"), "reported")


def test_failed_node_is_the_one_named_and_not_the_writer():
    log = "*** JOB 4 ON n01 CANCELLED AT 10:00 DUE TO NODE FAILURE ***\nsrun: error: Node failure on n09\n"
    assert place(lead(log)) == ("node-failure", [], ["n09"])


def test_kernel_report_leads_wherever_it_stands():
    failure = traceback("RuntimeError: something odd")
    assert lead(failure + XID).finding.code == lead(XID + STEPS + failure).finding.code == "xid-79"


@pytest.mark.parametrize(
    ("log", "expected"),
    [
        ("".join(map(timeout, [0, 1, 3, 4, 5, 6, 7])), ("rank-stalled", [2])),
        ("world_size=4\n" + "".join(map(timeout, range(3))), ("rank-stalled", [3])),
        ("".join(map(timeout, range(8, 16))), ("rank-stalled", list(range(8)))),
        ("RuntimeError: Ranks 1, 5 failed to pass monitoredBarrier in 9 ms", ("rank-stalled", [1, 5])),
        ("".join(map(timeout, range(4))), ("collective-timeout", [])),
        ("world_size=8\n" + timeout(0) + timeout(5), ("collective-timeout", [])),
        (timeout(0) + timeout(1, operation="BROADCAST") + timeout(2), ("collective-mismatch", [1])),
        (timeout(0) + timeout(1) + timeout(2, elements=8), ("collective-mismatch", [2])),
        (timeout(0, operation="SEND") + timeout(1, operation="RECV"), ("collective-timeout", [])),
        (timeout(0) + timeout(1, operation="BROADCAST", in_group=0), ("collective-timeout", [])),
        (timeout(0, 5) + timeout(1) + timeout(2), ("ranks-out-of-step", [0])),
    ],
    ids=range(11),
)
def test_timeouts_are_compared(log, expected):
    assert place(lead(log))[:2] == expected


@pytest.mark.parametrize(
    "log",
    [
        STEPS + "Exception ignored in: <function Engine.__del__>\n" + traceback(OWN, first="__del__"),
        "ERROR 03-02 10:00:07 [a.py:1] CUDA out of memory\n" + STEPS,
        traceback(FULL, first="try_batch") + STEPS,
        traceback(OWN, "ERROR 03-02 10:00:07 [a.py:1] ") + 'INFO:  192.0.2.1:4 - "POST /v1 HTTP/1.1" 200 OK\n',
        "Exception in thread Thread-2:\n" + traceback(OWN, first="_bootstrap_inner") + STEPS,
        "E0302 10:00:07.1 4 tune.py:2] Error in candidate 3:\nE0302 10:00:07.1 4 tune.py:2] Ignoring this choice.\n",
        STEPS + "[rank1]:[W302 10:00:07.1 TCPStore.cpp:125] [c10d] recvValue failed: Connection reset by peer\n",
        "Training finished\nProcess Fork-2:\n" + traceback("EOFError", library="multiprocessing/connection.py"),
        traceback(FULL) + "retrying with a smaller batch\n" + STEPS,
        "ERROR no metrics agent\n" + "INFO saved a shard\n" * 3,
        PORT.format("gpu1") + STEPS + "Training finished\n",
        traceback(OWN, "[rank1]: ") + torchrun(1) + STEPS + "Training finished\n",
    ],
    ids=range(12),
)
def test_survived_error_is_no_failure(log):
    explanation = explained(log)
    assert explanation.entries == []
    assert {(entry.finding.severity, entry.finding.blame) for entry in explanation.survived} == {("note", "unknown")}


@pytest.mark.parametrize("after", [STEPS, STEPS + "done\n", "Job finished\n", STEPS + torchrun(0)], ids=range(4))
def test_buffered_output_after_an_uncaught_exception_is_no_survival(after):
    assert lead(traceback(FULL) + after).finding.code == "device-out-of-memory"


@pytest.mark.parametrize(
    ("line", "code"),
    [
        ("slurmstepd: error: *** JOB 12 ON n01 CANCELLED AT 10:00 DUE TO TIME LIMIT ***", "job-time-limit"),
        ("[rank3]: CUDA error: uncorrectable ECC error encountered", "gpu-ecc-error"),
    ],
)
def test_steps_after_a_deadly_message_are_no_survival(line, code):
    assert lead(f"{STEPS}{line}\n{STEPS}").finding.code == code


@pytest.mark.parametrize(
    "log",
    [
        traceback("ValueError: batch 3 has no labels"),
        "NVRM: Xid (PCI:0000:3b:00): 13, pid=1, Graphics Exception\n" + traceback(OWN),
        '  File "/job/data.py", line 58\n    def f(:\n          ^\nSyntaxError: invalid syntax\n',
        "  + Exception Group " + traceback("ExceptionGroup: two errors", "  | ").removeprefix("  | "),
    ],
    ids=["names-a-batch", "after-an-old-xid", "syntax", "group"],
)
def test_odd_exception_leads_with_its_line(log):
    assert lead(log).frame[:2] == ("/job/data.py", 58)


def test_report_that_explains_a_kill_takes_its_rank():
    log = torchrun(1, -9) + "slurmstepd: error: Detected 1 oom_kill event in StepId=4.0.\n"
    assert place(lead(log)) == ("job-memory-limit", [1], ["n07"])


def test_survived_error_does_not_hide_the_fatal_one_or_drain():
    log = traceback(FULL, first="try_batch") + PORT.format("gpu1") + STEPS + traceback(OWN)
    assert [entry.finding.code for entry in explained(log).entries] == ["unknown-error"]


def test_fault_that_seemed_survived_explains_a_hang_with_no_other_cause():
    assert place(lead(PORT.format("gpu1") + STEPS + timeout(0))) == ("rdma-port-down", [], ["gpu1"])


def test_fatal_error_is_found_amid_a_long_log_of_survived_ones():
    survived = (traceback("ValueError: bad row", first="load") + STEPS * 20) * 400
    entry = lead(survived + traceback(OWN, "[rank5]: ") + "NCCL INFO idle\n" * 60_000 + timeout(0))
    assert (place(entry), entry.frame.line) == (("unknown-error", [5], []), 58)


def test_logs_are_merged_by_their_clocks():
    late, early = (f"2026-03-02 10:0{minute}:00 INFO saving\n" for minute in (5, 1))
    assert lead(late + traceback(FULL), early + traceback(OWN)).finding.code == "unknown-error"


def test_folder_of_torchrun_is_read(tmp_path, explain_paths):
    for rank, text in enumerate([traceback(CLOSED), STEPS, traceback(OWN)]):
        (tmp_path / f"run/attempt_0/{rank}").mkdir(parents=True)
        (tmp_path / f"run/attempt_0/{rank}/stderr.log").write_text(text)
    (tmp_path / "train.py").write_text(f"MESSAGE = '{ECC}'")
    (tmp_path / "weights").write_bytes(bytes(range(256)) + ECC.encode())
    first, second = explain_paths(tmp_path)["findings"]
    assert (first["ranks"], first["frame"]["line"], second["code"]) == ([2], 58, "peer-closed-connection")


def test_empty_folder_is_refused(tmp_path, capsys):
    assert main(["explain", str(tmp_path)]) == 4
    assert "holds no log" in capsys.readouterr().err


def test_large_log_is_explained_under_a_memory_cap(tmp_path):
    letters = str.maketrans("0123456789", "ghijklmnop")
    noise = "".join(f"request {str(number).translate(letters)}{'.' * 200}\n" for number in range(20_000))
    (tmp_path / "job.log").write_text(noise + prefixed("[rank4]: ", ECC))
    result = subprocess.run(
        [sys.executable, "-m", "pytest_accelsmoke", "explain", "--json", tmp_path],
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_AS, (100 * 10**6,) * 2),
        capture_output=True,
        check=True,
    )
    assert json.loads(result.stdout)["findings"][0]["ranks"] == [4]


PIECES = (traceback(OWN, "1: [rank9]: ") + LINK + torchrun(2) + timeout(1) + RETRIES + STEPS + XID).splitlines()


@settings(derandomize=True, max_examples=60, deadline=None, database=None)
@given(
    st.lists(st.sampled_from(PIECES).flatmap(lambda line: st.sampled_from([line, line[:30]])) | st.text(), max_size=25)
)
def test_any_mix_of_lines_is_read_and_only_the_xid_drains(lines):
    for entry in explained("\n".join(lines)).entries:
        assert entry.finding.blame not in DRAIN_BLAMES or entry.finding.code == "xid-79"


PUBLIC_LEADS = {
    "ascend-gather-bad-token": ("npu-index-out-of-range", [], []),
    "corrupt-image-then-infiniband-errors": ("sample-unreadable", [11], ["hpc-g22"]),
    "efa-fork-abort": ("efa-fork-unsafe", [0], ["queue1-st-p4d-2"]),
    "infiniband-link-flaps": ("rdma-port-down", [], ["ib-n48"]),
    "one-rank-oom-others-time-out": ("device-out-of-memory", [2], ["asr-w-0"]),
    "triton-cache-on-nfs": ("compile-cache-shared", [9], ["trainer-1"]),
    "uneven-batches": ("collective-mismatch", [0, 1], ["elm-2"]),
}


def test_public_logs():
    folder = shared_data("job-logs")
    for case in json.loads((folder / "cases.json").read_text()):
        entries = explained((folder / f"{case['name']}.log").read_text()).entries
        assert bool(entries) != case["healthy"], case["name"]
        assert case["may_drain"] or not {entry.finding.blame for entry in entries} & set(DRAIN_BLAMES), case["name"]
        if case["name"] in PUBLIC_LEADS:
            assert place(entries[0]) == PUBLIC_LEADS[case["name"]]
