"""The job's own TPU variables. The run replaces most of them, so it would not meet what they do to the job."""

from collections.abc import Iterator, Mapping

from pytest_accelsmoke.backends.tpu.share import Share, bounds_size
from pytest_accelsmoke.backends.tpu.variables import BOUNDS, LAUNCH_BARRIER
from pytest_accelsmoke.host.variables import INVALID, variable_finding
from pytest_accelsmoke.results import Finding
from pytest_accelsmoke.text import counted

# torch_xla's launcher gives each rank its own value of these, unless they are set.
_OF_ONE_RANK = ("CLOUD_TPU_TASK_ID", "TPU_PROCESS_PORT")


def judge_for_libtpu(environ: Mapping[str, str]) -> Iterator[Finding]:
    if environ.get("TPU_LOAD_LIBRARY") == "0":
        yield variable_finding(INVALID, "TPU_LOAD_LIBRARY", environ, "forbids libtpu to load")
    for name in BOUNDS:
        if environ.get(name) and bounds_size(environ[name]) is None:
            yield variable_finding(INVALID, name, environ, "is no shape, such as 2,2,1")
    flags = [flag.lstrip("-").lower() for flag in environ.get("LIBTPU_INIT_ARGS", "").split() if LAUNCH_BARRIER in flag]
    if flags and flags[-1] in (LAUNCH_BARRIER, f"{LAUNCH_BARRIER}=true", f"{LAUNCH_BARRIER}=1"):
        message = "the launch barrier was turned off for this run: LIBTPU_INIT_ARGS turns it on for the job"
        fix = f"If the job hangs where its ranks run different programs, set --{LAUNCH_BARRIER}=false there."
        yield Finding("tpu-launch-barrier", "note", "environment", message, fix, "none")


def judge_for_torch_xla(share: Share, environ: Mapping[str, str]) -> Iterator[Finding]:
    if environ.get("TPU_SKIP_MDS_QUERY") and not environ.get("TPU_ACCELERATOR_TYPE"):
        effect = "makes torch_xla read TPU_ACCELERATOR_TYPE on import, and that is not set"
        yield variable_finding(INVALID, "TPU_SKIP_MDS_QUERY", environ, effect)
    processes = min(len(share.slots), bounds_size(environ.get("TPU_PROCESS_BOUNDS", "")) or len(share.slots))
    addresses = [address for address in environ.get("TPU_PROCESS_ADDRESSES", "").split(",") if address.strip()]
    preset = [name for name in _OF_ONE_RANK if environ.get(name) and processes > 1]
    if 0 < len(addresses) < processes:
        effect = f"names {counted(len(addresses), 'worker')}, and torch_xla.launch starts {processes}"
        finding = variable_finding(INVALID, "TPU_PROCESS_ADDRESSES", environ, effect)
        finding.fix = " ".join([finding.fix, *preset])
        yield finding
    elif not addresses:
        # Only notes: platforms set these for jobs that have one process on each host.
        effect = "would be the same in every rank of torch_xla.launch"
        yield from (variable_finding(INVALID, name, environ, effect, "note") for name in preset)
