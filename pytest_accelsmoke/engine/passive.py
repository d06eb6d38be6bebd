"""The look at a node that needs no torch and no device context, and so is safe beside a running job."""

from dataclasses import replace

from pytest_accelsmoke.engine.run import Run
from pytest_accelsmoke.engine.startup import Startup
from pytest_accelsmoke.host.network.inspection import EarlierLook
from pytest_accelsmoke.results import Record
from pytest_accelsmoke.settings import Settings


def passive_check(settings: Settings, last_look: EarlierLook | None = None) -> Record:
    """Read the host and the driver. With no failure, the record is INCONCLUSIVE, with the finding `nothing-checked`."""
    settings = replace(settings, level="quick", checks=None, group=False, drills=(), replay=None)
    return Run(settings, Startup(settings.kind, loads_torch=False), last_look=last_look).complete().record
