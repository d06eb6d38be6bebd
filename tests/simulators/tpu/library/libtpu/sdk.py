"""SIMULATED_LINKS has the rows of `ici_link_health`, between semicolons, or `crash`. Without it there are none."""

import os
from types import SimpleNamespace

_ROWS = os.environ.get("SIMULATED_LINKS", "")
if _ROWS == "crash":
    # Google's tpu-info tries this import in a process of its own first, for that reason.
    os.abort()


def _get_metric(name):
    rows = {"ici_link_health": [row for row in _ROWS.split(";") if row]}[name]
    return SimpleNamespace(data=lambda: rows)


tpumonitoring = SimpleNamespace(get_metric=_get_metric)
