"""The result record as JSON. `record.schema.json`, beside this file, describes the format."""

import json
import math
import sys
from dataclasses import asdict
from datetime import datetime, timezone
from pathlib import Path
from typing import Any, TypeGuard, TypeVar, get_args

from pytest_accelsmoke.errors import InputError
from pytest_accelsmoke.files import read_text
from pytest_accelsmoke.results import (
    SCHEMA,
    Action,
    Blame,
    CheckResult,
    Device,
    Evidence,
    Finding,
    Outcome,
    Record,
    Severity,
    Verdict,
)

MAX_RECORD_BYTES = 8 * 2**20

_VERDICTS, _OUTCOMES, _SEVERITIES = get_args(Verdict), get_args(Outcome), get_args(Severity)
_TYPE_NAMES = {str: "text", int: "a whole number", bool: "true or false", list: "a list", dict: "an object"}

_T = TypeVar("_T")
_Object = dict[str, Any]
# Names a host's latest records, for a caller that keeps them elsewhere than --accel-json says.
LAST_RECORD_VARIABLE = "ACCELSMOKE_LAST_RECORD"


def record_json(record: Record) -> str:
    """Strict JSON, which has no NaN: a metric that is not finite is left out."""
    fields = {"schema": SCHEMA, "verdict": record.verdict, "summary": record.summary, **asdict(record)}
    checks = [
        {**_known(vars(check)), "device": check.device, "metrics": _numbers(check.metrics)} for check in record.checks
    ]
    devices = [_known(vars(device)) for device in record.devices]
    return json.dumps({**fields, "devices": devices, "checks": checks}, indent=1, allow_nan=False) + "\n"


def read_record(path: Path) -> Record:
    return parse_record(read_text(path, MAX_RECORD_BYTES), str(path))


def parse_record(text: str, source: str) -> Record:
    """The record in `text`. Raises InputError, naming `source`, if it is cut off or is something else."""
    try:
        fields = json.loads(text)
    except json.JSONDecodeError as error:
        if not text.strip():
            raise InputError(f"{source} is empty") from None
        cause = "is cut off or damaged" if text.lstrip().startswith("{") else "is not JSON"
        raise InputError(f"{source} {cause} (line {error.lineno}, column {error.colno})") from None
    except (RecursionError, ValueError):
        raise InputError(f"{source} is not a result record: it nests too deeply or holds a huge number") from None
    try:
        return _record(fields)
    except ValueError as error:
        raise InputError(f"{source} is not a result record: {error}") from None


def timestamp_now() -> str:
    return datetime.now(timezone.utc).strftime("%Y-%m-%dT%H:%M:%SZ")


def start_time(record: Record) -> float | None:
    """When the run started, in seconds since the epoch; None if the record does not say."""
    try:
        moment = datetime.fromisoformat(record.started.upper().replace("Z", "+00:00"))
    except ValueError:
        return None
    return moment.replace(tzinfo=moment.tzinfo or timezone.utc).timestamp()


def _record(fields: Any) -> Record:
    if not isinstance(fields, dict) or "schema" not in fields:
        raise ValueError('it has no "schema"')
    if fields["schema"] != SCHEMA or fields["schema"] is True:
        raise ValueError(f"its schema is {fields['schema']!r:.40}, and this version reads schema {SCHEMA}")
    return Record(
        host=_required(fields, "host"),
        verdict=_choice(fields, "verdict", _VERDICTS),
        accel=_optional(fields, "accel", str) or "",
        level=_optional(fields, "level", str) or "",
        started=_optional(fields, "started", str) or "",
        summary=_optional(fields, "summary", str) or "",
        seconds=_seconds(fields),
        drill=_optional(fields, "drill", bool) or False,
        partial=_optional(fields, "partial", bool) or False,
        stack={name: str(version) for name, version in _known(_optional(fields, "stack", dict) or {}).items()},
        devices=[_device(device) for device in _objects(fields, "devices")],
        checks=[_usual_check(check) or _check(check) for check in _objects(fields, "checks")],
        findings=[_finding(finding) for finding in _objects(fields, "findings")],
        not_checked=[str(entry) for entry in _optional(fields, "not_checked", list) or []],
        variables=_optional(fields, "variables", dict) or {},
    )


def _device(fields: _Object) -> Device:
    return Device(
        id=_required(fields, "id"),
        name=_optional(fields, "name", str) or "",
        verdict=_choice(fields, "verdict", _VERDICTS, "inconclusive"),
        memory_bytes=_optional(fields, "memory_bytes", int),
        physical_index=_optional(fields, "physical_index", int),
        pci=_optional(fields, "pci", str),
        uuid=_optional(fields, "uuid", str),
        serial=_optional(fields, "serial", str),
        firmware=_optional(fields, "firmware", str),
    )


def _usual_check(fields: _Object) -> CheckResult | None:
    """A short cut for a check that needs no mending, since a fleet has millions. `_check` reads all others."""
    try:
        check = CheckResult(**fields)
        numbers = (check.seconds, *check.metrics.values())
        # float.__abs__ refuses any other type, and one NaN or infinity shows in the sum.
        all_finite = math.isfinite(sum(map(float.__abs__, numbers)))
    except (TypeError, AttributeError):
        return None
    named = type(check.id) is type(check.device) is str and check.id and check.detail is None
    return check if all_finite and named and check.outcome in _OUTCOMES else None


def _check(fields: _Object) -> CheckResult:
    return CheckResult(
        id=_required(fields, "id"),
        device=_optional(fields, "device", str),
        outcome=_choice(fields, "outcome", _OUTCOMES),
        seconds=_seconds(fields),
        metrics=_numbers(_optional(fields, "metrics", dict) or {}),
        detail=_optional(fields, "detail", str),
    )


def _finding(fields: _Object) -> Finding:
    code = _required(fields, "code")
    return Finding(
        code=code,
        severity=_choice(fields, "severity", _SEVERITIES),
        blame=_choice(fields, "blame", get_args(Blame), "unknown"),
        message=_optional(fields, "message", str) or code,
        fix=_optional(fields, "fix", str) or "",
        action=_choice(fields, "action", get_args(Action), "inspect"),
        device=_optional(fields, "device", str),
        evidence=_choice(fields, "evidence", get_args(Evidence), "") or None,
    )


def _optional(fields: _Object, name: str, kind: type[_T]) -> _T | None:
    value = fields.get(name)
    if value is None or type(value) is kind:
        return value
    raise ValueError(f'"{name}" is not {_TYPE_NAMES[kind]}')


def _required(fields: _Object, name: str) -> str:
    value = _optional(fields, name, str)
    if not value:
        raise ValueError(f'"{name}" is missing')
    return value


def _choice(fields: _Object, name: str, choices: tuple[str, ...], default: str | None = None) -> Any:
    """One of `choices`. With a `default`, a word that a later version added reads as that."""
    value = fields.get(name)
    if value in choices:
        return value
    if isinstance(value, str) and (word := value.strip().lower().replace(" ", "_")) in choices:
        return word
    if default is None:
        raise ValueError(f'"{name}" is not one of {", ".join(choices)}')
    return default


def _objects(fields: _Object, name: str) -> list[_Object]:
    entries = _optional(fields, name, list) or []
    if not all(isinstance(entry, dict) for entry in entries):
        raise ValueError(f'"{name}" is not a list of objects')
    return entries


def _seconds(fields: _Object) -> float:
    seconds = fields.get("seconds")
    return float(seconds) if _is_finite(seconds) else 0.0


def _numbers(metrics: _Object) -> dict[str, float]:
    return {name: float(value) for name, value in metrics.items() if _is_finite(value)}


def _is_finite(value: object) -> TypeGuard[float]:
    if isinstance(value, float):
        return math.isfinite(value)
    return type(value) is int and abs(value) <= sys.float_info.max


def _known(fields: _Object) -> _Object:
    return {name: value for name, value in fields.items() if value is not None}
