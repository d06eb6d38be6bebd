"""Finds the devices whose rates fall, or whose error counters grow, from run to run."""

import math
from collections import defaultdict
from collections.abc import Iterator
from statistics import NormalDist
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from pytest_accelsmoke.fleet.history.findings import HistoryFinding, Series, date_text
from pytest_accelsmoke.fleet.history.runs import DAY, Column, Run
from pytest_accelsmoke.fleet.history.tracks import Stay, Track
from pytest_accelsmoke.fleet.measurements import Metric
from pytest_accelsmoke.fleet.outliers import FALSE_ALARMS, MAD_TO_SIGMA, rate_unit
from pytest_accelsmoke.results import Finding
from pytest_accelsmoke.text import counted

MIN_DECLINE = 0.05
# A device's first third of runs is compared with its last few.
FEWEST_RECENT_RUNS, MOST_RECENT_RUNS = 3, 7
MIN_HOSTS_FOR_FLEET_TREND = 3
MIN_RISES = 3
MIN_TIMES_USUAL_GROWTH = 10

# The standard error of a median, over that of a mean.
_MEDIAN_ERROR = math.sqrt(math.pi / 2)
_Array = NDArray[Any]


class _Block(NamedTuple):
    """One metric of the tracks that have equally many values of it. Each has a row, in order of time."""

    tracks: _Array
    times: _Array
    values: _Array


def find_trends(stays: list[Stay], tracks: list[Track]) -> list[HistoryFinding]:
    """Return the steepest decline of each track that has one, and a note for each rate that fell on most hosts."""
    samples = _samples(stays)
    # So many series are judged that each must be far beyond chance.
    chance = FALSE_ALARMS / max(len(samples) * len(tracks), 1)
    by_track: defaultdict[Track | None, list[HistoryFinding]] = defaultdict(list)
    with np.errstate(all="ignore"):
        for metric, parts in sorted(samples.items()):
            judge = _falling_rates if rate_unit(metric.name) else _growing_counters
            for found in judge(metric, _blocks(parts), tracks, chance):
                by_track[found.track].append(found)
    findings = by_track.pop(None, [])
    for steepest, *others in (sorted(found, key=lambda each: -each.weight) for found in by_track.values()):
        if others:
            steepest.finding.message += f"; {counted(len(others), 'other metric')} worsened too"
        findings.append(steepest)
    return findings


def _falling_rates(
    metric: Metric, blocks: list[_Block], tracks: list[Track], chance: float
) -> Iterator[HistoryFinding]:
    blocks = [block for block in blocks if block.values.shape[1] >= 2 * FEWEST_RECENT_RUNS]
    if not blocks:
        return
    shapes = [_RateShape(block.values) for block in blocks]
    usual_noise = np.nanmedian(np.concatenate([shape.noise for shape in shapes]))
    # A new driver may slow every device alike, and then no node is to be pulled.
    hosts = {tracks[number].host for block in blocks for number in block.tracks.tolist()}
    fleet = np.nanmedian(np.concatenate([shape.kept for shape in shapes]))
    fleet = min(fleet, 1.0) if len(hosts) >= MIN_HOSTS_FOR_FLEET_TREND else 1.0
    name, unit = f"{metric.check} {metric.name}", rate_unit(metric.name)
    if 1 - fleet > max(MIN_DECLINE, 2 * usual_noise):
        message = f"most devices became slower: {name} of {metric.model} fell by {1 - fleet:.0%}"
        fix = "Look for a change that reached all hosts, such as a driver, a power limit or the room's temperature."
        yield HistoryFinding(Finding("fleet-slowed", "note", "unknown", message, fix, "inspect"))

    for block, shape in zip(blocks, shapes, strict=True):
        error = np.maximum(shape.noise, usual_noise) * _MEDIAN_ERROR * math.sqrt(1 / shape.early + 1 / shape.recent)
        least = np.maximum(MIN_DECLINE, -NormalDist().inv_cdf(chance) * error)
        decline = 1 - shape.kept / fleet
        # Even the best recent run must be slow: a few disturbed runs are no trend.
        for row in np.flatnonzero((decline > least) & (1 - shape.best_kept / fleet > least / 2)):
            series = Series(name, block.times[row].tolist(), block.values[row].tolist(), unit)
            message = (
                f"it is getting slower: {name} fell by {1 - shape.kept[row]:.0%}, from {shape.before[row]:.4g} to "
                f"{shape.before[row] * shape.kept[row]:.4g} {unit}, since {date_text(series.times[0])}"
            )
            fix = "Look at its cooling, power limit and link. If those are sound, replace it."
            finding = Finding("declining", "warn", "unknown", message, fix, "inspect")
            yield HistoryFinding(finding, tracks[block.tracks[row]], series, float(decline[row]))


class _RateShape:
    """For each row of rates: its early level, the share of that which it has kept, and its relative noise."""

    def __init__(self, values: _Array) -> None:
        self.early = max(values.shape[1] // 3, FEWEST_RECENT_RUNS)
        self.recent = min(self.early, MOST_RECENT_RUNS)
        self.before = _row_medians(values[:, : self.early])
        scale = np.where(self.before > 0, self.before, np.nan)
        self.kept = _row_medians(values[:, -self.recent :]) / scale
        self.best_kept = values[:, -self.recent :].max(axis=1) / scale
        # From the steps between runs, which a trend hardly changes.
        self.noise = _row_medians(np.abs(np.diff(values))) * MAD_TO_SIGMA / math.sqrt(2) / scale


def _row_medians(values: _Array) -> _Array:
    ordered, count = np.sort(values), values.shape[1]
    medians: _Array = (ordered[:, (count - 1) // 2] + ordered[:, count // 2]) / 2
    return medians


def _growing_counters(
    metric: Metric, blocks: list[_Block], tracks: list[Track], chance: float
) -> Iterator[HistoryFinding]:
    """Some counters creep on healthy devices, so growth counts only if it is far beyond that of the others."""
    blocks = [block for block in blocks if block.values.shape[1] > MIN_RISES]
    if not blocks:
        return
    # Only rises count, since a reboot sets some counters back to zero.
    rises = [np.maximum(np.diff(block.values), 0) for block in blocks]
    days = [np.maximum(block.times[:, -1] - block.times[:, 0], DAY) / DAY for block in blocks]
    daily = np.sort(np.concatenate([rise.sum(axis=1) / span for rise, span in zip(rises, days, strict=True)]))
    # The fastest hundredth, and at least one device, is set aside as suspect.
    peers = daily[: -max(len(daily) // 100, 1)]
    usual = float(np.minimum(peers, MIN_TIMES_USUAL_GROWTH * np.median(daily) + 0.1).mean()) if len(peers) else 0.0
    for block, rise, span in zip(blocks, rises, days, strict=True):
        growth, times = rise.sum(axis=1), np.count_nonzero(rise, axis=1)
        expected = np.maximum(usual * span, 0.01)
        # Chernoff's bound on the chance of so much growth, if errors came at the peers' rate.
        is_unlikely = growth * np.log(growth / expected) - growth + expected > -math.log(chance)
        for row in np.flatnonzero((times >= MIN_RISES) & (growth > MIN_TIMES_USUAL_GROWTH * expected) & is_unlikely):
            series = Series(metric.name, block.times[row].tolist(), block.values[row].tolist(), "count")
            message = (
                f"an error counter keeps growing: {metric.name} rose by {growth[row]:.0f} in "
                f"{counted(int(times[row]), 'step')} since {date_text(series.times[0])}, "
                f"and by {usual * span[row]:.1f} on its peers"
            )
            fix = "Run the deep level on it while it is idle, and plan to replace it if the counter goes on rising."
            finding = Finding("declining", "warn", "unknown", message, fix, "inspect")
            yield HistoryFinding(finding, tracks[block.tracks[row]], series, float(times[row]) / rise.shape[1])


class _Part(NamedTuple):
    """One metric in the runs that have the same columns. `tracks` has a row for each stay, the rest for each run."""

    times: _Array
    stays: _Array
    tracks: _Array
    values: _Array


def _samples(stays: list[Stay]) -> dict[Metric, list[_Part]]:
    # By identity, since runs share their columns and hashing those is slow.
    groups: defaultdict[int, dict[Stay, list[Run]]] = defaultdict(lambda: defaultdict(list))
    for stay in stays:
        for run in stay.runs:
            groups[id(run.columns)][stay].append(run)
    samples: defaultdict[Metric, list[_Part]] = defaultdict(list)
    for group in groups.values():
        runs = [run for own in group.values() for run in own]
        columns: tuple[Column, ...] = runs[0].columns
        table = np.frombuffer(b"".join([run.values for run in runs]), np.float32).reshape(len(runs), -1)
        times = np.array([run.time for run in runs])
        stay_of_run = np.repeat(np.arange(len(group)), [len(own) for own in group.values()])
        numbers = {
            devices: np.array([[_track_number(stay, device) for device in devices] for stay in group])
            for devices in {column.devices for column in columns}
        }
        start = 0
        for metric, devices in columns:
            samples[metric].append(_Part(times, stay_of_run, numbers[devices], table[:, start : start + len(devices)]))
            start += len(devices)
    return samples


def _track_number(stay: Stay, device: str | None) -> int:
    """A record may measure a device that it does not list, and then there is nothing to follow."""
    return stay.tracks[device].number if device in stay.tracks else -1


def _blocks(parts: list[_Part]) -> list[_Block]:
    tracks = np.concatenate([part.tracks[part.stays].T.ravel() for part in parts])
    times = np.concatenate([np.tile(part.times, part.values.shape[1]) for part in parts])
    values = np.concatenate([part.values.T.ravel() for part in parts]).astype(np.float64)
    usable = np.flatnonzero((tracks >= 0) & np.isfinite(values))
    # Complex numbers sort by their real part and then by the other, and a stable sort is quick on ordered stretches.
    order = usable[np.argsort(tracks[usable] + 1j * times[usable], kind="stable")]
    counts = np.bincount(tracks[order])
    starts = np.cumsum(counts) - counts
    blocks = []
    for count in np.unique(counts[counts > 0]):
        numbers = np.flatnonzero(counts == count)
        places = order[starts[numbers, None] + np.arange(count)]
        blocks.append(_Block(numbers, times[places], values[places]))
    return blocks
