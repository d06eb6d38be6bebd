"""A job is killed while it saves, and resumed from what `checkpoint latest` prints. It must end as if never killed."""

import importlib
import multiprocessing
import os
import resource
import signal
import sys
import time
from contextlib import contextmanager, suppress

import pytest
import torch

from tests.checkpoints.making import assert_same_bits
from tests.heavy.checkpoints import jobs

# ACCELSMOKE_KILLS=100 makes a longer trial of it.
KILLS = int(os.environ.get("ACCELSMOKE_KILLS", "6"))
LAST_SAVE = 3 * jobs.SAVE_EVERY


def in_a_process(job, folder, resume=None, kill=None):
    """Run a job, and return its exit code and the last step that it finished saving."""
    finished = multiprocessing.RawValue("i", 0)
    seconds = []

    @contextmanager
    def saving(step):
        if kill and step == kill[0]:
            kill[1](seconds)
        start = time.perf_counter()
        yield
        seconds.append(time.perf_counter() - start)
        finished.value = step
        if kill and step == kill[0]:
            os.kill(os.getpid(), signal.SIGKILL)

    def work():
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        torch.save(job(str(folder), resume, saving), folder.with_suffix(".pt"))
        folder.with_suffix(".imports").write_text(" ".join(sys.modules))

    process = multiprocessing.get_context("fork").Process(target=work)
    process.start()
    process.join(300)
    process.kill()
    process.join()
    return process.exitcode, finished.value


# With its default action, each of these signals ends the process at once, as SIGKILL does: nothing is flushed.
def after_share_of_the_time(share):
    def arm(seconds):
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.setitimer(signal.ITIMER_REAL, share * min(seconds))

    return arm


def at_byte(size):
    def arm(_):
        signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
        resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))

    return arm


@pytest.mark.parametrize("job", [jobs.trainer_job, jobs.lora_job, jobs.dcp_job, jobs.deepspeed_job, jobs.lightning_job])
def test_a_job_resumes_from_the_answer_and_ends_with_the_same_weights(run, tmp_path, job):
    assert in_a_process(job, tmp_path / "whole") == (0, jobs.STEPS)
    # The libraries import much on first use. Imported here, it is not imported again after each fork.
    for module in (tmp_path / "whole.imports").read_text().split():
        with suppress(ImportError):
            importlib.import_module(module)
    expected = torch.load(tmp_path / "whole.pt")
    largest = max(path.stat().st_size for path in (tmp_path / "whole").rglob("*") if path.is_file())
    kills = [(LAST_SAVE, after_share_of_the_time((at + 0.5) / KILLS)) for at in range(KILLS)]
    kills += [(LAST_SAVE, at_byte(size)) for size in (largest // 9, largest - 1)]
    kills += [(jobs.SAVE_EVERY, at_byte(largest // 2))]
    skipped = 0
    for number, kill in enumerate(kills):
        folder = tmp_path / f"run{number}"
        code, finished = in_a_process(job, folder, kill=kill)
        assert code in (-signal.SIGKILL, -signal.SIGALRM, -signal.SIGXFSZ)
        answer = run("latest", folder).json
        # A save may be whole on the disk a moment before the job knows it.
        assert (answer["step"] or 0) in (finished, kill[0]), answer
        skipped += len(answer["skipped"])
        resume = run("latest", folder, text=True).out.strip() or None
        assert in_a_process(job, folder, resume) == (0, 0 if answer["step"] == jobs.STEPS else jobs.STEPS)
        assert_same_bits(torch.load(folder.with_suffix(".pt")), expected)
        assert run("latest", folder).json["step"] == jobs.STEPS
    # Lightning moves a finished file into place, so a kill leaves no broken step.
    assert skipped >= 3 or job is jobs.lightning_job
