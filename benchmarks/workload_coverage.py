"""The share of real models' operations that each level of the readiness run judges.

python benchmarks/workload_coverage.py
"""

from collections import Counter

import real_models
from commands import row
from logical_devices import LEVELS, run_check

from pytest_accelsmoke.analysis import votes
from pytest_accelsmoke.analysis.trace import Scrutiny


def judged_operators(check):
    """Those of which a judge saw a call, on one of two siblings."""
    look = {f"cpu:{index}": run_check(check, index, Scrutiny((index, 2))).trace for index in range(2)}
    return {entry.operation for entry in look["cpu:0"].entries} - set(votes.coverage(look)["cpu:0"].unjudged)


if __name__ == "__main__":
    models = real_models.census()
    # Each model's time counts as much as another's.
    shares = Counter()
    for census in models.values():
        shares.update(
            {name: seconds / census.seconds.total() / len(models) for name, seconds in census.seconds.items()}
        )
    print(f"{len(shares)} operators in {', '.join(models)}")
    for level, checks in LEVELS.items():
        judged = set().union(*map(judged_operators, checks))
        by_kind, by_time = len(judged & set(shares)) / len(shares), sum(shares[name] for name in judged)
        row(f"{level}: operators judged", f"{by_kind:.1%}, and {by_time:.1%} by time", "at least 95%", by_kind >= 0.95)
        print("  not judged:", ", ".join(sorted(set(shares) - judged)) or "none")
