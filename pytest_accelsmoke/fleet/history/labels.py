"""Labels of hosts, such as the rack, and the faults that cluster by one."""

import math
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from pytest_accelsmoke.errors import InputError
from pytest_accelsmoke.files import read_text
from pytest_accelsmoke.fleet.history.findings import HistoryFinding
from pytest_accelsmoke.fleet.host_table import HOST_COLUMN, is_blank_or_comment, read_header
from pytest_accelsmoke.fleet.hosts import MAX_FILE_BYTES
from pytest_accelsmoke.nodeset import MAX_HOSTS, expand
from pytest_accelsmoke.results import Finding
from pytest_accelsmoke.text import counted

MIN_CLUSTER = 3
# The chance that faults which fall at random make any group look like a cluster.
FALSE_CLUSTERS = 0.01

# For each label, each host's value. The hosts are in lower case.
Labels = dict[str, dict[str, str]]


def read_labels(path: Path) -> Labels:
    """Read a table with a column of hosts or node sets, and a column for each label."""
    labels: Labels = defaultdict(dict)
    header, listed = None, 0
    for number, line in enumerate(read_text(path, MAX_FILE_BYTES).split("\n"), 1):
        try:
            if is_blank_or_comment(line, header):
                continue
            if header is None:
                header = read_header(line)
                if header is None or len(header.titles) < 2:
                    raise InputError("the first line must be a header, such as host,rack")
                continue
            cells = header.cells(line)
            hosts = expand(cells.pop(HOST_COLUMN, "").lower())
            if (listed := listed + len(hosts)) > MAX_HOSTS:
                raise InputError(f"this goes past the limit of {MAX_HOSTS:,} hosts")
            for label, value in cells.items():
                for host in hosts if label and value else ():
                    if labels[label].setdefault(host, value) != value:
                        raise InputError(f"{host} already has the {label} {labels[label][host]}")
        except InputError as error:
            raise InputError(f"{path}, line {number}: {error}") from None
    if not labels:
        raise InputError(f"{path} gives no host a label")
    return labels


def find_clusters(labels: Labels, hosts: list[str], faulty: set[str]) -> Iterator[HistoryFinding]:
    """Yield each group, such as one rack, that has more of the `faulty` hosts than chance would give it."""
    groups: dict[str, defaultdict[str, list[str]]] = {label: defaultdict(list) for label in labels}
    for label, values in labels.items():
        for host in hosts:
            if value := values.get(host.lower()) or values.get(host.lower().partition(".")[0]):
                groups[label][value].append(host)
    tests = sum(len(members) >= MIN_CLUSTER for by_value in groups.values() for members in by_value.values())
    if not any(groups.values()):
        message = "the labels match no host: none of the hosts in the records is in the table"
        yield HistoryFinding(Finding("labels-unused", "note", "data", message, "Use the records' names.", "configure"))
    for label, by_value in groups.items():
        hit = {value: [host for host in members if host.lower() in faulty] for value, members in by_value.items()}
        total, total_hit = sum(map(len, by_value.values())), sum(map(len, hit.values()))
        for value, members in by_value.items():
            size, count = len(members), len(hit[value])
            if count >= MIN_CLUSTER and _chance_of(count, size, total_hit, total) < FALSE_CLUSTERS / tests:
                message = (
                    f"faults cluster in {label} {value}: {count} of its {counted(size, 'host')} had one, "
                    f"against {total_hit - count} of the other {total - size}"
                )
                fix = "Look at what these hosts share, such as power, cooling or a switch, before you replace cards."
                finding = Finding("fault-cluster", "warn", "unknown", message, fix, "inspect")
                yield HistoryFinding(finding, weight=count, hosts=hit[value])


def _chance_of(count: int, size: int, total_hit: int, total: int) -> float:
    """Return the chance that `size` hosts drawn at random hold `count` faulty ones or more (Fisher's exact test)."""

    def log_choices(among: int, taken: int) -> float:
        return math.lgamma(among + 1) - math.lgamma(taken + 1) - math.lgamma(among - taken + 1)

    return sum(
        math.exp(log_choices(total_hit, hits) + log_choices(total - total_hit, size - hits) - log_choices(total, size))
        for hits in range(count, min(size, total_hit) + 1)
    )
