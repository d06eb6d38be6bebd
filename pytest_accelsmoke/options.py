"""The options, each a flag and an ini/TOML setting. Every pytest start imports this, so it stays a plain table."""

from typing import Any, NamedTuple

# `accelsmoke check` hands pytest the run that it has begun, on a plugin object of this name.
COMMAND = "accelsmoke-command"


class Option(NamedTuple):
    flag: str
    # None for a switch.
    metavar: str | None
    help: str
    repeats: bool = False

    @property
    def setting(self) -> str:
        return self.flag.removeprefix("--").replace("-", "_")

    def parser_arguments(self) -> dict[str, Any]:
        common = {"dest": self.setting, "default": None, "help": self.help}
        if self.metavar is None:
            return {**common, "action": "store_true"}
        return {**common, "action": "append" if self.repeats else "store", "metavar": self.metavar}


OPTIONS = (
    Option("--accel", "KIND", "cuda, rocm, tpu, xla, npu, cpu or auto. With no path, it starts the readiness run"),
    Option("--accel-level", "LEVEL", "quick, standard (the default) or deep"),
    Option("--accel-devices", "LIST", "only these devices, as in 0,2-3 (default: all that are visible)"),
    Option("--accel-dtypes", "LIST", "only these of fp32, bf16, fp16, fp64 (default: all that the device has)"),
    Option("--accel-expect", "N", "fewer than N visible devices is NOT READY"),
    Option("--accel-timeout", "S", "limit for one check; past it, a hang (default: 60, or 300 where kernels compile)"),
    Option("--accel-deadline", "S", "limit for the whole run (default: 8 times the timeout, at least 480)"),
    Option("--accel-duration", "S", "length of the burn at the deep level (default: 60)"),
    Option("--accel-json", "PATH", "write the result record here; {host} expands"),
    Option("--accel-prometheus", "PATH", "write metrics here, for node-exporter's textfile collector"),
    Option("--accel-log", "PATH", "write each step with its time here, for a bug report; {host} expands"),
    Option("--accel-host", "NAME", "the node's name in the record (default: the host name)"),
    Option("--accel-strict", None, "DEGRADED exits 1"),
    Option("--accel-ignore", "CODE", "accept this finding, which becomes a note", repeats=True),
    Option("--accel-escalate", "CODE", "this finding fails the node and drains it", repeats=True),
    Option("--accel-baseline", "RECORD", "judge rates against this record of a known-good node"),
    Option("--accel-path", "DIR", "a folder that the job needs: it must answer and have room", repeats=True),
    Option("--accel-checkpoint", "PATH", "verify this checkpoint, or a run's latest, from its indexes", repeats=True),
    Option("--accel-checks", "DIR", "also run this folder's pytest tests, isolated, and count them in the verdict"),
    Option("--accel-replay", "FILE.py:FUNCTION", "also judge each operation of your own step, FUNCTION(device)"),
    Option("--accel-group", None, "also check across the nodes that torchrun or srun started together"),
    Option(
        "--accel-inject",
        "FAULT@DEVICE",
        "a drill: plant wrong-value, bit-flip, nan, hang, crash, slow, collective or op:NAME, as in nan@cpu:1",
        repeats=True,
    ),
)
