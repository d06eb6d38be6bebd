"""The record of a host that gave no usable one. It is INCONCLUSIVE and says why, so that no host is ever dropped."""

from pytest_accelsmoke.record_file import timestamp_now
from pytest_accelsmoke.results import Action, Blame, Finding, Record
from pytest_accelsmoke.text import one_line

_ADVICE: dict[str, tuple[Blame, Action, str]] = {
    "unreachable": ("unknown", "retry", "Make `ssh HOST true` work without a prompt, then rerun the host."),
    "no-answer": ("unknown", "inspect", "Look for a stuck mount or driver on the host, or allow it more time."),
    "activation-failed": ("environment", "configure", "Run the activation command on the host, and correct it."),
    "not-installed": (
        "environment",
        "configure",
        "Install pytest-accelsmoke beside the job's torch, or say where it is with --python or --activate.",
    ),
    "options-refused": ("environment", "configure", "Correct the options; `accelsmoke check --help` lists them."),
    "no-result": ("unknown", "inspect", "Run `accelsmoke check` on the host and read its output."),
    "unfinished": ("unknown", "retry", "Run `accelsmoke fleet` again with --rerun."),
    "unreadable-record": ("data", "retry", "Check the host again, or move the file out of the results."),
    "stale-record": ("data", "retry", "Check the host again, and find out why its scheduled run left no record."),
    "missing-record": ("data", "retry", "Check the host, and find out why its scheduled run left no record."),
}


def placeholder_record(host: str, code: str, message: str) -> Record:
    blame, action, fix = _ADVICE[code]
    return Record(
        host=host,
        accel="",
        level="",
        started=timestamp_now(),
        summary=f"accelsmoke: INCONCLUSIVE  {one_line(message, 300)}  {one_line(host)}",
        findings=[Finding(code, "fail", blame, message, fix, action)],
    )
