"""What stands behind `pytest_accelsmoke.check`."""

from collections.abc import Mapping

from pytest_accelsmoke.engine.run import Run
from pytest_accelsmoke.errors import InputError
from pytest_accelsmoke.options import OPTIONS
from pytest_accelsmoke.results import Record
from pytest_accelsmoke.settings import Given, parse_settings
from pytest_accelsmoke.text import suggestion


def check(accel: str, keywords: Mapping[str, object]) -> Record:
    names = {option.setting.removeprefix("accel_"): option.setting for option in OPTIONS}
    if unknown := [name for name in keywords if name not in names]:
        raise TypeError(f"check() has no option {unknown[0]!r}{suggestion(unknown[0], names)}")
    given = {names[name]: Given(value, name) for name, value in {"accel": accel, **keywords}.items()}
    conclusion = Run(parse_settings(given)).complete()
    if conclusion.errors:
        raise InputError(conclusion.errors[0])
    return conclusion.record
