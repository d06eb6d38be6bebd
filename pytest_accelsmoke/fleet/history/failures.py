"""Finds the devices and hosts that keep failing, and the bad devices that were moved."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import replace
from itertools import pairwise
from typing import NamedTuple

from pytest_accelsmoke.fleet.collect import PASSING
from pytest_accelsmoke.fleet.history.findings import HistoryFinding, Series, date_text
from pytest_accelsmoke.fleet.history.runs import DAY, Run
from pytest_accelsmoke.fleet.history.tracks import Stay, Track
from pytest_accelsmoke.results import Finding
from pytest_accelsmoke.text import counted

MIN_FAILURES = 3
# Flapping is MIN_FAILURES separate spells of failure that begin within this many days, or this many runs.
FLAPPING_DAYS, FLAPPING_RUNS = 14, 20
MIN_HOSTS_FOR_COMMON_CAUSE = 3


class Outcome(NamedTuple):
    """A run that failed the device or host, or that passed it. Runs that say neither have no outcome."""

    run: Run
    failure: Finding | None


Timelines = dict[Track, list[Outcome]]


def failure_timelines(stays: list[Stay]) -> Timelines:
    """Return the outcomes of each device and host that has ever failed.

    A host answers for the failures of its devices, except those of a device that is named itself or has left.
    """
    common = _common_failures(stays)

    def own(run: Run) -> list[Finding]:
        return [each for each in run.failures if each.blame != "unknown" or (run.time // DAY, each.code) not in common]

    failed = [(stay, each) for stay in stays for run in stay.runs if run.failures for each in own(run)]
    timelines: Timelines = {}
    for track in dict.fromkeys(stay.tracks.get(failure.device) for stay, failure in failed if failure.device):
        if track is not None:
            timelines[track] = [
                Outcome(run, failure)
                for run, device in track.sightings()
                if (failure := next((each for each in own(run) if each.device == device), None))
                or run.verdict in PASSING
                or (run.failures and all(each.device not in (None, device) for each in run.failures))
            ]
    named = {track for track, outcomes in timelines.items() if _count_failures(outcomes) >= MIN_FAILURES}

    def is_the_hosts(stay: Stay, failure: Finding) -> bool:
        track = stay.tracks.get(failure.device or "")
        return not track or not (track in named or track.is_replaced or track.host.lower() != stay.host.lower())

    for host in dict.fromkeys(stay.tracks[None] for stay, _ in failed):
        timelines[host] = [
            Outcome(run, failure)
            for stay, _ in host.stays
            for run in stay.runs
            if (failure := next((each for each in own(run) if is_the_hosts(stay, each)), None))
            or run.verdict in PASSING
        ]
    return timelines


def repeated_failures(timelines: Timelines) -> Iterator[HistoryFinding]:
    for track, outcomes in timelines.items():
        count = _count_failures(outcomes)
        if count < MIN_FAILURES:
            continue
        failures = [(run, failure) for run, failure in outcomes if failure]
        (first_run, _), (last_run, last) = failures[0], failures[-1]
        codes = Counter(failure.code for _, failure in failures)
        seen = ", ".join(f"{code} ({times})" for code, times in codes.most_common(3))
        message = (
            f"it keeps failing: {len(failures)} of {counted(len(outcomes), 'run')} failed between "
            f"{date_text(first_run.time)} and {date_text(last_run.time)}, with {seen}"
        )
        fix = "Take it out of service even if it passes now, and send `accelsmoke bundle` to the vendor."
        # The blame and its evidence are those of the last failure.
        finding = replace(last, code="repeat-offender", message=message, fix=fix, action="inspect")
        yield HistoryFinding(finding, track, _series(outcomes), count)

        starts = _spell_starts(outcomes)
        if any(
            last - first < FLAPPING_RUNS or outcomes[last].run.time - outcomes[first].run.time <= FLAPPING_DAYS * DAY
            for first, last in zip(starts, starts[MIN_FAILURES - 1 :], strict=False)
        ):
            message = f"its fault comes and goes: it passed and then failed again {counted(len(starts) - 1, 'time')}"
            fix = "Do not return it to service on one pass. Run the deep level, and look at its cooling and seating."
            flapping = replace(finding, code="flapping", severity="warn", message=message, fix=fix)
            yield HistoryFinding(flapping, track, None, len(starts))


def moved_devices(timelines: Timelines, declining: set[Track]) -> Iterator[HistoryFinding]:
    """Yield each device that is on another host than the one where it failed or declined."""
    for track in dict.fromkeys([*timelines, *sorted(declining, key=lambda track: track.number)]):
        moves = [(old, new) for (old, _), (new, _) in pairwise(track.stays) if old.host.lower() != new.host.lower()]
        if not moves:
            continue
        old, new = moves[-1]
        arrival, outcomes = new.runs[0].time, timelines.get(track, [])
        failed = [run for run, failure in outcomes if failure]
        before = sum(run.time < arrival for run in failed)
        if not before and track not in declining:
            continue
        message = f"a suspect device was moved here: it came from {old.host} by {date_text(arrival)}, and "
        if not before:
            message += "it has been declining"
        elif len(failed) > before:
            message += f"its fault came with it ({counted(before, 'failure')} before, {len(failed) - before} since)"
        else:
            message += f"had failed {counted(before, 'time')} before that, but has not since"
        fix = "A fault that follows a card is the card's. Return the card, and do not move it again."
        finding = Finding("device-moved", "warn", "unknown", message, fix, "inspect")
        yield HistoryFinding(finding, track, _series(outcomes) if outcomes else None, len(failed))


def _common_failures(stays: list[Stay]) -> set[tuple[float, str]]:
    """Return the days and codes with which most hosts failed. Without evidence, such a cause is no one host's."""
    checked: defaultdict[float, set[str]] = defaultdict(set)
    failed: defaultdict[tuple[float, str], set[str]] = defaultdict(set)
    for run in (run for stay in stays for run in stay.runs):
        checked[run.time // DAY].add(run.host)
        for failure in run.failures:
            failed[run.time // DAY, failure.code].add(run.host)
    return {
        (day, code)
        for (day, code), hosts in failed.items()
        if len(hosts) >= MIN_HOSTS_FOR_COMMON_CAUSE and 2 * len(hosts) > len(checked[day])
    }


def _count_failures(outcomes: list[Outcome]) -> int:
    """Count an unbroken spell once for each day, since a hook may see one fault every few minutes."""
    passes, counted_days = 0, set()
    for run, failure in outcomes:
        if failure:
            counted_days.add((passes, run.time // DAY))
        else:
            passes += 1
    return len(counted_days)


def _spell_starts(outcomes: list[Outcome]) -> list[int]:
    return [at for at, outcome in enumerate(outcomes) if outcome.failure and not (at and outcomes[at - 1].failure)]


def _series(outcomes: list[Outcome]) -> Series:
    return Series("failed runs", [each.run.time for each in outcomes], [float(bool(each.failure)) for each in outcomes])
