"""Works out from all ranks' dumps who waits for whom.

A rank waits in a group if another member has not entered the collective that it has. The cause lies with the ranks that
are waited for and wait for nobody. If there are none, the ranks wait in a circle, and the program deadlocks.
"""

from collections import defaultdict
from collections.abc import Iterable

from pytest_accelsmoke.diagnosis.hangs import findings
from pytest_accelsmoke.diagnosis.hangs.dumps import Dump, Standing
from pytest_accelsmoke.diagnosis.hangs.findings import Hang, ranks_text

# By group, then by rank.
Standings = dict[str, dict[int, Standing]]


def find_hang(dumps: Iterable[Dump], world_size: int = 0) -> Hang | None:
    """Name the cause of a hang, or return None if the dumps show none. `world_size` adds ranks that no dump names."""
    by_rank = {dump.rank: dump for dump in dumps}
    members = _members(by_rank, world_size)
    standings = {group: _standings(group, ranks, by_rank) for group, ranks in members.items()}
    return _mismatch(standings) or _Waits(by_rank, members, standings).cause()


def _members(dumps: dict[int, Dump], world_size: int) -> dict[str, list[int]]:
    listed: dict[str, dict[int, tuple[int, ...]]] = defaultdict(dict)
    members: dict[str, set[int]] = defaultdict(set)
    members["0"].update(range(max(world_size, max(dumps, default=-1) + 1)))
    for dump in dumps.values():
        for group, ranks in dump.members.items():
            # Equal lists are one object, and a list of all ranks is long.
            listed[group][id(ranks)] = ranks
        for group in dump.groups:
            members[group].add(dump.rank)
    for group, lists in listed.items():
        members[group].update(*lists.values())
    return {group: sorted(ranks) for group, ranks in members.items()}


def _standings(group: str, ranks: list[int], dumps: dict[int, Dump]) -> dict[int, Standing]:
    """Where each member that left a dump stands."""
    known = {rank: dumps[rank].groups[group] for rank in ranks if rank in dumps and group in dumps[rank].groups}
    front = max((standing.entered for standing in known.values() if standing.calls), default=0)
    is_pending = any(standing.unfinished for standing in known.values())
    for rank in ranks:
        if rank not in dumps:
            continue
        dump, standing = dumps[rank], known.get(rank)
        if standing is None or not standing.calls:
            # The group's entries may only have dropped out of this rank's buffer. Its counters then show it level.
            counted = standing.entered if standing else 0
            level = dump.is_partial and (counted >= front or front in dump.unnamed)
            unknowable = dump.is_partial and not is_pending and not _is_last_for_any(group, known, dumps)
            known[rank] = Standing(front if level or unknowable else min(counted, front))
    return known


def _is_last_for_any(group: str, ranks: Iterable[int], dumps: dict[int, Dump]) -> bool:
    return any(dumps[rank].last_group == group for rank in ranks)


def _mismatch(standings: Standings) -> Hang | None:
    for group, ranks in standings.items():
        histories: dict[tuple[int, tuple[str, ...]], list[int]] = defaultdict(list)
        for rank, standing in ranks.items():
            histories[standing.entered, standing.calls].append(rank)
        calls: dict[int, dict[str, list[int]]] = defaultdict(lambda: defaultdict(list))
        for (entered, history), same in histories.items() if len(histories) > 1 else ():
            for number, call in enumerate(history, entered - len(history) + 1):
                calls[number][call] += same
        for number in sorted(calls):
            if len(calls[number]) > 1 and not any("coalesced" in call for call in calls[number]):
                return findings.mismatch(f"collective {number} of group {group}", calls[number])
    return None


class _Waits:
    def __init__(self, dumps: dict[int, Dump], members: dict[str, list[int]], standings: Standings) -> None:
        self._dumps = dumps
        self._members = members
        self._standings = standings
        # For each rank, one place where it waits, and one where it is waited for.
        self._waiting: dict[int, str] = {}
        self._awaited: dict[int, str] = {}
        self._stuck: set[int] = set()
        self._absent = {rank for ranks in members.values() for rank in ranks} - dumps.keys()
        for group in standings:
            self._compare(group)

    def _compare(self, group: str) -> None:
        ranks = self._standings[group]
        entered = [standing.entered for standing in ranks.values()]
        front, back = max(entered, default=0), min(entered, default=0)
        # A collective that has finished on one rank was entered by all, so whoever has not finished it is stuck in it.
        finished = max((self._finished(rank, standing) for rank, standing in ranks.items()), default=0)
        oldest = min(filter(None, (standing.unfinished for standing in ranks.values())), default=0)
        for rank, standing in ranks.items():
            if standing.entered > back:
                self._waiting.setdefault(rank, f"collective {max(back + 1, oldest)} of group {group}")
            if standing.entered < front:
                self._awaited.setdefault(rank, f"collective {max(standing.entered + 1, oldest)} of group {group}")
            if standing.unfinished is not None and standing.unfinished < finished:
                self._stuck.add(rank)

    def _finished(self, rank: int, standing: Standing) -> int:
        if self._dumps[rank].is_gloo or not standing.calls:
            return 0
        return standing.entered if standing.unfinished is None else standing.unfinished - 1

    def cause(self) -> Hang | None:
        self._add_absent_ranks()
        stalled = self._awaited.keys() - self._waiting.keys()
        if stalled - self._absent:
            # A dump that is missing beside a rank that is plainly behind may only not have been collected.
            stalled -= {rank for rank in self._absent if not self._holds_up_level_ranks(rank, stalled)}
        receiving = self._receiving_from(stalled) if stalled else set()
        stalled = (stalled - receiving) or stalled
        # If most ranks seem stuck, the dumps were only taken at different moments.
        stuck = self._stuck - stalled if 2 * len(self._stuck) <= len(self._dumps) else set()
        if stalled or stuck:
            return findings.stalled(stalled | stuck, self._evidence(stalled, stuck))
        if self._waiting:
            return findings.deadlock(self._circle())
        return self._transfers() or self._level()

    def _add_absent_ranks(self) -> None:
        for group, ranks in self._members.items():
            absent = self._absent.intersection(ranks) if self._absent else ()
            standings = self._standings[group]
            inside = [rank for rank, standing in standings.items() if self._may_be_inside(rank, group, standing)]
            if absent and inside:
                place = f"collective {max(standings[rank].entered for rank in inside)} of group {group}"
                for rank in absent:
                    self._awaited.setdefault(rank, place)
                for rank in inside:
                    if rank not in self._awaited or standings[rank].unfinished:
                        self._waiting.setdefault(rank, place)

    def _may_be_inside(self, rank: int, group: str, standing: Standing) -> bool:
        dump = self._dumps[rank]
        return standing.unfinished is not None or (dump.is_gloo and dump.last_group == group)

    def _holds_up_level_ranks(self, absent: int, stalled: set[int]) -> bool:
        """Whether this rank is missing from a group in which ranks wait though nobody else is behind."""
        return any(
            absent in self._members[group]
            and len({standing.entered for standing in ranks.values()}) == 1
            and any(self._may_be_inside(rank, group, ranks[rank]) for rank in ranks.keys() - stalled)
            for group, ranks in self._standings.items()
        )

    def _peers(self, rank: int) -> set[int]:
        """The ranks that have not begun their side of this rank's unfinished transfers."""
        peers = set()
        for transfer in self._dumps[rank].transfers if rank in self._dumps else ():
            ranks = self._members[transfer.group]
            if transfer.peer < len(ranks):
                peer = ranks[transfer.peer]
                theirs = self._dumps[peer].transfers if peer in self._dumps else []
                answers = (other for other in theirs if other.group == transfer.group and other.kind != transfer.kind)
                if not any(ranks[other.peer : other.peer + 1] == [rank] for other in answers):
                    peers.add(peer)
        return peers

    def _receiving_from(self, stalled: set[int]) -> set[int]:
        """The stalled ranks that are only held up by a transfer with another of them."""
        return {rank for rank in stalled - self._stuck if self._peers(rank) & stalled and not self._has_backlog(rank)}

    def _has_backlog(self, rank: int) -> bool:
        return any(standing.unfinished for standing in self._dumps[rank].groups.values())

    def _evidence(self, stalled: set[int], stuck: set[int]) -> str:
        parts = []
        if behind := stalled - self._absent:
            parts.append(f"{ranks_text(behind)} did not enter {self._awaited[min(behind)]}")
            if len(behind) > 1 and any(dump.is_gloo for dump in self._dumps.values()):
                parts.append("gloo records no send or receive, so one of them may only be waiting for another")
        if absent := stalled & self._absent:
            parts.append(f"{ranks_text(absent)} left no dump (dead, or not collected) for {self._awaited[min(absent)]}")
        if stuck:
            parts.append(f"the device of {ranks_text(stuck)} did not finish work that its peers have finished")
        return "; ".join(parts)

    def _circle(self) -> dict[str, list[int]]:
        places = defaultdict(list)
        for rank in sorted(self._waiting.keys() & self._awaited.keys()):
            places[self._waiting[rank]].append(rank)
        return places

    def _transfers(self) -> Hang | None:
        peers = {rank: self._peers(rank) for rank in self._dumps}
        waiting = {rank for rank in peers if peers[rank]}
        if stalled := set().union(*peers.values()) - waiting:
            return findings.stalled(stalled, "a send or receive was begun, and not answered from there")
        places = defaultdict(list)
        for rank in waiting:
            places[f"a {self._dumps[rank].transfers[-1].kind}"].append(rank)
        return findings.deadlock(places) if waiting else None

    def _level(self) -> Hang | None:
        for group, ranks in self._standings.items():
            numbers = {standing.unfinished for standing in ranks.values()}
            if len(ranks) > 1 and None not in numbers:
                return findings.unfinished(f"collective {min(filter(None, numbers), default=0)} of group {group}")
        return None
