"""Every operation of a modern training step gives the right bits.

These tests assert nothing themselves. Each sends back a trace, and `analysis/votes.py` judges those of all siblings.
"""

from pytest_accelsmoke.checks.spec import check
from pytest_accelsmoke.checks.target import Target

POSITION = 35


@check("workload", is_judged=True, patience=2)
def test_training_step_repeats_and_agrees_with_the_siblings(device: Target) -> None:
    from pytest_accelsmoke.checks.workload import passes

    passes.run_workload(device, passes.QUICK)


@check("workload-thorough", level="standard", is_judged=True, patience=3)
def test_every_dtype_agrees_with_float64_and_repeats_many_times(device: Target) -> None:
    from pytest_accelsmoke.checks.workload import passes

    passes.run_workload(device, passes.THOROUGH)


@check("replay", is_judged=True, patience=5, waits="other", runs_users_code=True)
def test_users_own_step_passes_the_same_judges(device: Target) -> None:
    from pytest_accelsmoke.checks.workload import users_step

    if device.users_step is None:
        device.skip("no step was given with --accel-replay")
    users_step.replay(device, device.users_step)
