"""The command that checks a host over SSH, and the record that is made of its reply."""

import math
import shlex
from dataclasses import dataclass, replace

from pytest_accelsmoke.errors import USAGE_EXIT, InputError
from pytest_accelsmoke.fleet.hosts import Host
from pytest_accelsmoke.fleet.placeholder import placeholder_record
from pytest_accelsmoke.fleet.ssh import Reply
from pytest_accelsmoke.record_file import parse_record, record_json
from pytest_accelsmoke.results import Record

# Login scripts and banners print what they like, so the record travels between two of these lines.
MARK = "==== accelsmoke record ===="
ACTIVATION_FAILED = 97

_NOT_RUNNABLE = (126, 127)
_GRACE_SECONDS = 5


@dataclass(frozen=True)
class RemoteCheck:
    options: list[str]
    timeout: float
    python: str | None = None
    activate: str | None = None

    def command(self, host: Host) -> str:
        """One line, for any login shell. It has a limit of its own, since killing ssh would not stop it."""
        steps = []
        if activate := host.activate or self.activate:
            # A trap, since a sourced script may give up by calling `exit` itself.
            steps += [
                f"trap 'exit {ACTIVATION_FAILED}' EXIT",
                f"eval {shlex.quote(activate)} >&2 || exit",
                "trap - EXIT",
            ]
        steps += [
            "set +eu",  # An activation script may have turned these on.
            self._choose_program(),
            "scratch=$(mktemp -d) || exit",
            """trap 'rm -rf "$scratch"' EXIT""",
            f'"$@" check {shlex.join(self._options_for(host))} --accel-json="$scratch/record.json" >&2',
            "status=$?",
            f"""printf '\\n%s\\n' '{MARK}' "$(cat "$scratch/record.json" 2>/dev/null)" '{MARK}'""",
            "exit $status",
        ]
        limit = math.ceil(self.timeout) + _GRACE_SECONDS
        return f"timeout -k {_GRACE_SECONDS} {limit} bash -c {shlex.quote('; '.join(steps))}"

    def _choose_program(self) -> str:
        if self.python is None:
            return "set -- accelsmoke; command -v accelsmoke >/dev/null || set -- python3 -m pytest_accelsmoke"
        in_home = self.python.startswith("~/")
        python = f"~/{shlex.quote(self.python[2:])}" if in_home else shlex.quote(self.python)
        return f"set -- {python} -m pytest_accelsmoke"

    def _options_for(self, host: Host) -> list[str]:
        """The host's own settings come last, and so win."""
        own = {"accel": host.accel, "accel-expect": host.expect, "accel-host": host.node}
        return [*self.options, *(f"--{name}={value}" for name, value in own.items() if value)]


def read_reply(node: str, reply: Reply) -> tuple[Record, str]:
    """The host's record and its JSON, which is kept as sent: a newer version may have added fields."""
    parts = reply.stdout.split(f"{MARK}\n")
    text = parts[-2].strip() if len(parts) >= 3 else ""
    try:
        record = parse_record(text, "the record that it sent") if text else _explain_silence(node, reply)
    except InputError as error:
        record, text = placeholder_record(node, "no-result", f"no result: {error}"), ""
    if text and record.host == node:
        return record, f"{text}\n"
    record = replace(record, host=node, seconds=record.seconds or round(reply.seconds, 1))
    return record, record_json(record)


def _explain_silence(node: str, reply: Reply) -> Record:
    if reply.status is None:
        code, headline = "no-answer", "timed out"
    elif reply.unreachable:
        code, headline = "unreachable", "unreachable"
    elif reply.status == ACTIVATION_FAILED:
        reason = reply.reason if reply.stderr.strip() else "it printed nothing"  # The status is ours, not its own.
        return placeholder_record(node, "activation-failed", f"the activation command failed: {reason}")
    elif reply.status in _NOT_RUNNABLE or "No module named" in reply.reason:
        code, headline = "not-installed", "accelsmoke is not installed"
    elif reply.status == USAGE_EXIT:
        code, headline = "options-refused", "the check refused its options"
    else:
        code, headline = "no-result", "no result"
    return placeholder_record(node, code, f"{headline}: {reply.reason.removeprefix('accelsmoke: error: ')}")
