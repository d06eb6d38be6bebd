"""The fleet report as one page that needs no network.

The data travels as JSON, and `page/report.js` puts it into the document only ever as text.
"""

import base64
import hashlib
import html
import json
from array import array
from bisect import bisect_left
from collections import defaultdict
from importlib.resources import files
from itertools import chain, pairwise
from string import Template
from typing import Any

from pytest_accelsmoke.fleet.collect import GROUP_WORDS, HostResult
from pytest_accelsmoke.fleet.drain import cause_label, drain_causes, drain_commands
from pytest_accelsmoke.fleet.hosts import is_host_name
from pytest_accelsmoke.fleet.measurements import Layout, Span
from pytest_accelsmoke.fleet.outliers import Distribution, rate_unit
from pytest_accelsmoke.fleet.summary import Summary
from pytest_accelsmoke.record_file import timestamp_now
from pytest_accelsmoke.reports.fleet_json import fleet_json
from pytest_accelsmoke.reports.fleet_text import fleet_text, headline

BINS = 48
# In a larger fleet, a host with no findings keeps only its rates: the other metrics are most of the page's size.
MAX_HOSTS_IN_FULL = 1000


def fleet_html(summary: Summary) -> str:
    script = page_asset("report.js")
    data = json.dumps(_page_data(summary), separators=(",", ":"), allow_nan=False)
    return Template(page_asset("report.html")).substitute(
        title=html.escape(headline(summary)),
        plain=html.escape(fleet_text(summary)),
        style=page_asset("report.css"),
        data=data.replace("<", "\\u003c"),  # So that no text can close the script element.
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )


def page_asset(name: str) -> str:
    return (files("pytest_accelsmoke.reports") / "page" / name).read_text(encoding="utf-8")


def _page_data(summary: Summary) -> dict[str, Any]:
    data = fleet_json(summary)
    metric_numbers = {distribution.metric: number for number, distribution in enumerate(summary.distributions)}
    for entry, distribution in zip(data["metrics"], summary.distributions, strict=True):
        if distribution.unit:
            entry.update(_histogram(distribution))
    for entry, outlier in zip(data["outliers"], summary.outliers, strict=True):
        entry["metric_number"] = metric_numbers[outlier.metric]
    layouts: dict[tuple[Layout, bool], tuple[int, list[Span]]] = {}
    for entry, result in zip(data["hosts"], summary.fleet.hosts, strict=True):
        in_full = bool(entry["findings"]) or len(data["hosts"]) <= MAX_HOSTS_IN_FULL
        if (result.layout, in_full) not in layouts:
            spans = [span for span in result.layout.spans if span.metric in metric_numbers]
            shown = [span for span in spans if in_full or rate_unit(span.metric.name)]
            layouts[result.layout, in_full] = len(layouts), shown
        entry.update(_details(result, *layouts[result.layout, in_full]))
    data["layouts"] = [[(metric_numbers[span.metric], span.devices) for span in spans] for _, spans in layouts.values()]
    data["drain_all"] = _drain_all(summary)
    return {**data, "words": GROUP_WORDS, "made": timestamp_now()}


def _histogram(distribution: Distribution) -> dict[str, Any]:
    """The axis spans at least 80% to 110% of the median, so that a healthy fleet looks as narrow as it is."""
    values, median = distribution.sorted_values, distribution.median
    low = max(min(values[0], 0.8 * median), 0)
    high = max(values[-1], min(1.1 * median, 1e300), low + 1e-9)
    edges = [0, *(bisect_left(values, low + (high - low) / BINS * step) for step in range(1, BINS)), len(values)]
    return {"low": low, "high": high, "bins": [after - before for before, after in pairwise(edges)]}


def _drain_all(summary: Summary) -> dict[str, str] | None:
    """Return, for each scheduler, the commands for all nodes that are to be drained. Slurm's are one for each cause."""
    hosts_by_code: defaultdict[str, list[str]] = defaultdict(list)
    for result in summary.to_drain:
        if is_host_name(result.host):
            hosts_by_code[cause_label(drain_causes(result.record)[0]).partition("@")[0]].append(result.host)
    hosts = list(chain.from_iterable(hosts_by_code.values()))
    if len(hosts) < 2:
        return None
    slurm = [drain_commands(names, code)["slurm"] for code, names in hosts_by_code.items()]
    return {"slurm": "\n".join(slurm), "kubernetes": drain_commands(hosts, "")["kubernetes"]}


def _details(result: HostResult, layout_number: int, spans: list[Span]) -> dict[str, Any]:
    """The values of `spans` travel as 32-bit floats in base64, which is short and quick to write."""
    record, values = result.record, array("f", result.values)
    shown = b"".join([values[start : start + len(devices)] for _, devices, start in spans])
    return {
        "stack": record.stack,
        "not_checked": record.not_checked,
        "cards": [
            (each.id, each.name, each.verdict, each.physical_index, each.pci, each.uuid) for each in record.devices
        ],
        "layout": layout_number,
        "values": base64.b64encode(shown).decode(),
    }
