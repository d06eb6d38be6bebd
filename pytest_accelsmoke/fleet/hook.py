"""The entry point that installed copies of the first release's `accelsmoke-hook` call."""

from pytest_accelsmoke.schedulers.hook import Outcome, main, run

__all__ = ["Outcome", "main"]

if __name__ == "__main__":
    run()
