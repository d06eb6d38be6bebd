"""Tells in seconds whether a node can run a PyTorch job, and if not, why and what to do."""

# Nothing is imported here, not even `typing`: every pytest start pays for it, and `python -m` would look in the
# working folder first.
TYPE_CHECKING = False
if TYPE_CHECKING:
    from pytest_accelsmoke.results import Record

__version__ = "0.1.0"


def check(accel: str = "auto", **options: object) -> "Record":
    """Run the readiness check, and return its record.

    Each option is a keyword without its `--accel-`, as in `check("cuda", level="quick", devices=[0, 1])`. The checks
    run in a new interpreter, so the caller may already have used its devices. Nothing is printed. A wrong value
    raises `InputError`, as does a file that was asked for and cannot be written.
    """
    from pytest_accelsmoke.engine.api import check

    return check(accel, options)
