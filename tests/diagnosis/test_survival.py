"""A job that went on or ended well did not fail, and what is printed after a crash is not going on."""

import pytest

from tests.diagnosis.logs import STEPS, explained, lead, prefixed, torchrun, traceback

OWN = "KeyError: 'labels'"
LOGGED = "ERROR 03-02 10:00:07 [core.py:1] "
INFO = "INFO 03-02 10:00:09 [core.py:2] "
ENGINE_GONE = LOGGED + "Engine core proc EngineCore_DP0 died unexpectedly, shutting down client.\n"
ANSWERED = 'INFO:  192.0.2.1:4 - "POST /v1/completions HTTP/1.1" 200 OK\n'
OLD_DRIVER = "cuda.py:1: UserWarning: CUDA initialization: The NVIDIA driver on your system is too old\n"
NO_DRIVER = "WARNING 03-02 10:00:07 [ops.py:1] ImportError('libcuda.so.1: cannot open shared object file')\n"


def bar(position, label="Epoch 1"):
    return f"{label}:  {position}%|###   | {position}/100 [01:00<02:00]\n"


def in_library(error, *frames):
    lines = "".join(f'  File "/usr/lib/python3.11/{file}", line 1, in {name}\n    call()\n' for file, name in frames)
    return f"Traceback (most recent call last):\n{lines}{error}\n"


HEALTHY = {
    "engine-ends-after-results": "Prompt: 'a', Generated text: 'b'\n" + ENGINE_GONE,
    "peer-leaves-after-the-save": STEPS + "model saved\nNCCL WARN socketProgress: Connection closed by remote peer\n",
    "warning-then-work": NO_DRIVER + INFO + "Loading the model\n",
    "error-line-then-work": LOGGED + "Failed to import kernels\n" + INFO + "Starting the API server\n",
    "error-line-then-a-stage": "ERROR no font\nwarm-up finished in 3 s\n",
    "logged-exception-then-work": traceback(OWN, LOGGED) + (INFO + "Loading a shard\n") * 3,
    "bare-exception-then-steps": OWN + "\n" + STEPS,
    "moving-bar": bar(10) + "ERROR no font\n" + bar(11),
    "rate": "NCCL WARN Call to ibv_open_device failed\n[3/9] 41000 tok/s\n",
    "nccl-warning-then-result": "NCCL WARN Call to ibv_open_device failed\nfinished\n",
    "finalizer": in_library("OSError: [Errno 16] busy: '.nfs01'", ("multiprocessing/util.py", "_run_finalizers")),
    "tracker-thread": in_library(
        "BrokenPipeError: [Errno 32] Broken pipe", ("threading.py", "run"), ("site-packages/wandb/run.py", "check")
    ),
    "logging-error": "--- Logging error ---\n"
    + traceback("TypeError: not all arguments converted", first="emit")
    + "Call stack:\n  File \"/job/train.py\", line 9, in <module>\n    main()\nMessage: 'x'\n",
}


@pytest.mark.parametrize("log", HEALTHY.values(), ids=HEALTHY)
def test_job_did_not_fail(log):
    explanation = explained(log)
    assert explanation.entries == []
    assert explanation.survived


@pytest.mark.parametrize("log", HEALTHY.values(), ids=HEALTHY)
def test_crash_after_the_same_lines_is_reported(log):
    entries = explained(log + traceback("RuntimeError: CUDA error: out of memory") + torchrun(0)).entries
    assert "device-out-of-memory" in [entry.finding.code for entry in entries]


@pytest.mark.parametrize(
    "after",
    [
        bar(10),
        bar(11, "Loading shards"),
        "wandb: Run summary:\nwandb:  loss 1.2\nwandb: epoch 3\n",
        "Training completed at Mon Mar 2 10:00:09\n",
        'INFO:  192.0.2.1:4 - "GET /health HTTP/1.1" 200 OK\n' * 5,
        (INFO + "Waiting for the workers\n") * 5,
    ],
    ids=["redrawn-bar", "loading", "summary", "echo", "probes", "waiting"],
)
def test_what_follows_a_crash_is_no_survival(after):
    assert OWN in lead(bar(10) + traceback(OWN, LOGGED) + after).finding.message


def test_lost_engine_is_a_failure_though_the_front_end_answers():
    assert (
        OWN
        in lead(
            prefixed(LOGGED, "EngineCore encountered a fatal error.") + traceback(OWN, LOGGED) + ANSWERED
        ).finding.message
    )
    assert explained(ANSWERED + ENGINE_GONE).entries


def test_server_that_came_up_survived_its_start_and_can_still_fail():
    started = traceback("ValueError: no plugin", LOGGED) + "INFO:  Application startup complete.\n"
    assert explained(started).entries == []
    crash = prefixed(LOGGED, in_library(OWN, ("site-packages/vllm/core.py", "step")))
    assert OWN in lead(started + crash).finding.message
    assert lead(started + LOGGED + "TimeoutError: RPC call to step timed out.").finding.code == "engine-worker-silent"


def test_warning_about_the_driver_leads_only_over_an_error_about_a_device():
    assert lead(OLD_DRIVER + traceback("AssertionError: needs a GPU")).finding.code == "driver-too-old"
    assert OWN in lead(OLD_DRIVER + traceback(OWN)).finding.message
