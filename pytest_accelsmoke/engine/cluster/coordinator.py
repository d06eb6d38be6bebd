"""Node 0's part: it orders the trials that find who is at fault."""

import itertools
from collections.abc import Callable
from dataclasses import replace

from pytest_accelsmoke.analysis.rates import baseline_rate
from pytest_accelsmoke.engine.cluster import pairs, speed
from pytest_accelsmoke.engine.cluster.judgement import Judgement
from pytest_accelsmoke.engine.cluster.messages import Answer, Report, Ruling, Trial
from pytest_accelsmoke.engine.cluster.placement import Placement
from pytest_accelsmoke.results import Record
from pytest_accelsmoke.settings import Settings

RATE_CHECK = "cross-node-rate"
_MOST_ROUNDS = 16
_SILENT = Answer(failure="it stopped answering", crashed=True, own_fix=None, rates={})


class _TrialFailed(Exception):
    """A wrong value or a hang in a trial that was meant to measure speed."""


class Coordinator:
    def __init__(
        self,
        placement: Placement,
        settings: Settings,
        baseline: Record | None,
        reports: dict[int, Report],
        order: Callable[[Trial], dict[int, Answer]],
    ) -> None:
        self._placement, self._settings, self._baseline = placement, settings, baseline
        self._reports, self._order = reports, order
        self._generations = itertools.count()
        self._judgement = Judgement(placement, reports)
        self._failed_check: str | None = None
        self._whole_rates: speed.Rates = {}
        self._crashed: set[int] = set()

    def rule(self, checks: list[str], can_split: bool) -> Ruling:
        """`can_split`: some of the nodes can form a group without the others, which those of a TPU slice cannot."""
        members = self._judgement.roll_call()
        self._judgement.compare(members)
        if not can_split and len(members) < self._placement.count:
            members = []
        if any(self._reports[rank]["is_shared"] for rank in members):
            # That node would take a smaller size than the others, and hang them.
            checks = [check for check in checks if check != RATE_CHECK]
        while members and (failure := self._try_whole(members, checks)):
            members = self._isolate(members, checks, failure, can_split)
        try:
            if self._whole_rates:
                self._judge_speed(members, can_split)
        except _TrialFailed as error:
            self._failed_check = RATE_CHECK
            members = self._isolate(members, [RATE_CHECK], str(error), can_split)
        return self._judgement.ruling(len(members), self._failed_check, self._settings.strict)

    def _try_whole(self, members: list[int], checks: list[str]) -> str | None:
        """Returns what went wrong."""
        generation = next(self._generations)
        for check in checks:
            answers = self._trial(check, [members], generation, is_whole=True)
            if failures := [answer["failure"] for answer in answers.values() if answer["failure"]]:
                self._failed_check = check
                self._crashed = {rank for rank, answer in answers.items() if answer["crashed"]}
                return failures[0]
            self._whole_rates = answers[members[0]]["rates"]
        return None

    def _isolate(self, members: list[int], checks: list[str], failure: str, can_split: bool) -> list[int]:
        """Name who is at fault, and return those that are left."""
        up_to_the_failure = checks[: checks.index(str(self._failed_check)) + 1]
        works: dict[pairs.Pair, bool] = {}
        seen: dict[int, str] = {}
        for _ in range(_MOST_ROUNDS if can_split and len(members) > 2 else 0):
            round_pairs, generation = pairs.next_pairs(members, works), next(self._generations)
            works |= dict.fromkeys(round_pairs, True)
            for check in up_to_the_failure:
                standing = [pair for pair in round_pairs if works[pair]]
                answers = self._trial(check, [list(pair) for pair in standing], generation)
                seen |= {rank: answer["failure"] for rank, answer in answers.items() if answer["failure"]}
                works |= {pair: not any(answers[rank]["failure"] for rank in pair) for pair in standing}
        found = pairs.conclude(members, works)
        if not found.involved and 0 < len(self._crashed) <= len(members) / 2:
            found = replace(found, crashed=sorted(self._crashed))
        elif not found.involved:
            found = replace(found, undecided=members)
        self._judgement.announce(found, "fail", lambda rank: seen.get(rank, failure))
        left = [rank for rank in members if rank not in found.involved]
        return left if can_split else []

    def _judge_speed(self, members: list[int], can_split: bool) -> None:
        if not members or not self._reports[members[0]]["judges_speed"]:
            return
        whole, expected = self._whole_rates, self._baseline_rates()
        if speed.slow_size(whole, expected):
            whole = speed.best_of([whole, *self._rates([members])])
        is_slow = bool(speed.slow_size(whole, expected))
        # Without a baseline, only the other pairs can tell what to expect.
        searches = can_split and len(members) > 2 and (is_slow or not expected)
        rates: dict[pairs.Pair, speed.Rates] = {}
        for _ in range(_MOST_ROUNDS if searches else 0):
            # A group far slower than its pairs may have one slow link, which only further pairs can meet.
            lags = speed.lags_behind(whole, speed.best_of(rates.values()))
            round_pairs = pairs.next_pairs(members, _fast_enough(rates), must_find=is_slow or lags)
            rates |= zip(round_pairs, self._rates([list(pair) for pair in round_pairs]), strict=True)
            is_fast = _fast_enough(rates)
            doubtful = [pair for pair in round_pairs if not is_fast[pair]]
            for pair, again in zip(doubtful, self._rates([list(pair) for pair in doubtful]), strict=True):
                rates[pair] = speed.best_of([rates[pair], again])
        is_fast = _fast_enough(rates)
        found = pairs.conclude(members, is_fast)
        if is_slow and not found.involved:
            found = replace(found, undecided=members)

        def seen(rank: int) -> str:
            if own := next((rates[pair] for pair in rates if rank in pair and not is_fast[pair]), None):
                return speed.describe(own, speed.best_of(rates.values()), "the best pair")
            return speed.describe(whole, expected, "the baseline")

        self._judgement.announce(found, "warn", seen)

    def _baseline_rates(self) -> speed.Rates:
        baseline = self._baseline
        rates = {name: baseline_rate(baseline, RATE_CHECK, name, None) for name in self._whole_rates if baseline}
        return {name: rate for name, rate in rates.items() if rate}

    def _rates(self, groups: list[list[int]]) -> list[speed.Rates]:
        answers = self._trial(RATE_CHECK, groups, next(self._generations))
        for answer in answers.values():
            if answer["failure"]:
                raise _TrialFailed(answer["failure"])
        return [answers[group[0]]["rates"] for group in groups]

    def _trial(self, check: str, groups: list[list[int]], generation: int, is_whole: bool = False) -> dict[int, Answer]:
        ranks = [rank for group in groups for rank in group]
        devices = {str(rank): self._reports[rank]["devices"] for rank in ranks}
        trial = Trial(check=check, groups=groups, generation=generation, devices=devices, is_whole=is_whole)
        answers = self._order(trial) if groups else {}
        self._judgement.misconfigured |= {rank: one["own_fix"] for rank, one in answers.items() if one["own_fix"]}
        return {rank: answers.get(rank, _SILENT) for rank in ranks}


def _fast_enough(rates: dict[pairs.Pair, speed.Rates]) -> dict[pairs.Pair, bool]:
    best = speed.best_of(rates.values())
    return {pair: not speed.slow_size(own, best) for pair, own in rates.items()}
