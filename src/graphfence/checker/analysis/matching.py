"""Compares the launches of all ranks, and finds the first mismatch or deadlock."""

from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from graphfence.checker.analysis import disagreements
from graphfence.checker.analysis.calls import (
    Call,
    Captured,
    Dropped,
    Ended,
    Left,
    Made,
    Outlasting,
    Probed,
    Record,
    Replayed,
    Replicas,
    Stepped,
    Stuck,
    Unused,
    Used,
)
from graphfence.checker.analysis.findings import Finding
from graphfence.checker.analysis.replicas import Drifts
from graphfence.checker.analysis.results import Losses

# These cannot end on one rank before all have begun. NCCL may buffer the others.
_NEEDS_ALL = ("all_", "reduce_scatter", "barrier")
_RECENT_MESSAGES = 4096


@dataclass(slots=True, eq=False)
class Meeting:
    """The calls, one for each member, that make up one collective or one message."""

    members: tuple[int, ...]
    size: int
    calls: dict[int, Call] = field(default_factory=dict)

    @property
    def full(self) -> bool:
        return len(self.calls) == self.size

    @property
    def missing(self) -> list[int]:
        return [] if self.full else [rank for rank in self.members if rank not in self.calls]


class Matcher:
    """Pairs up the ranks' calls, and keeps only the meetings that are not over yet.

    The ranks go on past a fault that `excused` accepts, which is then kept in `silenced`.
    """

    def __init__(self, excused: Callable[[Finding], bool] = lambda f: f.silenced) -> None:
        self._excused = excused
        self.ended: dict[int, Ended] = {}
        self.stuck: dict[int, Stuck] = {}
        self.silenced: dict[object, Finding] = {}
        self._launched: Counter[tuple[int, str, tuple[int, ...]]] = Counter()
        self._collectives: dict[tuple[str, tuple[int, ...], int], Meeting] = {}
        # Unpaired messages by group, receiver and tag, and then by operation and sender.
        self._messages: dict[tuple[str, int, int], dict[tuple[str, int | None], deque[Meeting]]]
        self._messages = defaultdict(dict)
        self._recent_messages: dict[tuple[int, int], Call] = {}
        self._cancelled: dict[tuple[int, str, int | None], Call] = {}
        self._any_source: set[tuple[str, int, int]] = set()
        self._open: dict[Meeting, None] = {}
        self._by_token: dict[tuple[int, int], list[Meeting]] = {}
        self._graphs: dict[tuple[int, int], tuple[Call, ...]] = {}
        self._left: set[tuple[int, str]] = set()
        self._disputed: Meeting | None = None
        self._made: dict[tuple[str, str], Meeting] = {}
        self._outlasting: dict[int, tuple[int, ...]] = {}
        self._losses, self.drifts = Losses(), Drifts()

    def add(self, rank: int, record: Record) -> None:
        match record:
            case Call():
                self._join(rank, record)
            case Made():
                self._make(rank, record)
            case Captured(graph, calls) if calls:
                self._graphs[rank, graph] = calls
            case Captured(graph):
                self._graphs.pop((rank, graph), None)
            case Replayed(graph, token):
                for captured in self._graphs[rank, graph]:
                    self._join(rank, captured._replace(token=token))
            case Stuck(threads) if threads:
                self.stuck[rank] = record
            case Stuck():
                self.stuck.pop(rank, None)
            case Dropped(token):
                if (call := self._recent_messages.get((rank, token))) is not None:
                    self._cancelled.setdefault((rank, call.group, call.peer), call)
            case Left(group):
                self._left.add((rank, group))
            case Outlasting(tokens):
                self._outlasting[rank] = tokens
            case Used() | Unused():
                self._losses.add(record)
            case Replicas() | Stepped() | Probed():
                self.drifts.add(rank, record)
            case Ended():
                self.ended.setdefault(rank, record)
                self.stuck.pop(rank, None)

    def findings(self) -> list[Finding]:
        """Returns the faults across ranks that did not stop the job."""
        return [*self.silenced.values(), *self._losses.findings(), *self.drifts.findings()]

    def mismatch(self) -> Finding | None:
        """Returns the first disagreement. It names more ranks as they arrive."""
        return disagreements.mismatch(self._disputed.calls) if self._disputed else None

    def deadlock(self) -> Finding | None:
        """Finds blocked ranks that only each other, or ranks that have ended, could unblock."""
        self.retire()
        blocked = set(self.stuck)
        while True:
            doomed = self._doomed(blocked) if blocked else set()
            causes = {rank: self._hopeless(rank, doomed) for rank in blocked}
            if all(causes.values()):
                break
            blocked = {rank for rank, cause in causes.items() if cause}
        waits = {
            rank: self._described(rank, meeting) for rank, meeting in causes.items() if meeting
        }
        gone = {rank for meeting in causes.values() if meeting for rank in self._gone(meeting)}
        return disagreements.deadlock(waits, gone) if waits else None

    def unmatched(self) -> Finding | None:
        """The first call that can have no counterpart. One that is not excused comes first."""
        first = None
        for finding in self.all_unmatched():
            if not self._excused(finding):
                return finding
            first = first or finding
        return first

    def all_unmatched(self) -> Iterator[Finding]:
        """Yields a finding for each call stack whose calls can have no counterpart."""
        if not (self.ended or self._left):
            return
        stacks: set[object] = set()
        for meeting in self._open:
            gone = self._gone(meeting)
            if not gone.isdisjoint(self._outlasting) and self._may_meet_outside(meeting):
                continue
            if len(meeting.calls) + len(set(meeting.missing) - gone) >= meeting.size:
                continue
            key = frozenset((each.location, each.location.stack) for each in meeting.calls.values())
            if key in stacks:
                continue
            stacks.add(key)
            if self._finished().issuperset(meeting.calls):
                yield disagreements.unanswered(meeting.calls, gone)
            else:
                waits = {rank: self._described(rank, meeting) for rank in meeting.calls}
                yield disagreements.deadlock(waits, gone)

    def cancelled(self) -> Finding | None:
        """A message that lost its handle, if its two ranks now hang on a message between them."""
        if any(ended.error for ended in self.ended.values()):
            # An exception drops handles as it unwinds.
            return None
        for (rank, group, peer), call in sorted(self._cancelled.items(), key=lambda x: x[0][0]):
            ends = set(call.members) if peer is None else {rank, peer}
            if ends <= self.stuck.keys() | self.ended.keys() and any(
                awaited.group == group and awaited.peer in (*ends, None)
                for end in ends
                for awaited in self._awaited_messages(end)
            ):
                return disagreements.cancelled(rank, call)
        return None

    def _awaited_messages(self, rank: int) -> Iterator[Call]:
        for tokens in self.stuck.get(rank, Stuck(())).threads:
            yield from filter(None, (self._recent_messages.get((rank, token)) for token in tokens))

    def retire(self) -> None:
        """Forgets the meetings that every member has reached."""
        before = None
        while before != len(self._open):
            before = len(self._open)
            for meeting in [meeting for meeting in self._open if meeting.full]:
                if not self._behind(meeting):
                    del self._open[meeting]
                    for rank, call in meeting.calls.items():
                        self._by_token[rank, call.token].remove(meeting)
                        if not self._by_token[rank, call.token]:
                            del self._by_token[rank, call.token]

    def _may_meet_outside(self, meeting: Meeting) -> bool:
        """Whether this is a message whose other end may lie before or after the checked block."""
        rank, call = next(iter(meeting.calls.items()))
        is_message = call.name in ("send", "recv")
        return is_message and call.token in self._outlasting.get(rank, (call.token,))

    def _finished(self) -> set[int]:
        return {rank for rank, ended in self.ended.items() if not ended.error}

    def _gone(self, meeting: Meeting) -> set[int]:
        """Returns the missing ranks that have ended normally or have left the group."""
        group = next(iter(meeting.calls.values())).group.partition("/")[0]
        return {
            rank
            for rank in meeting.missing
            if (not self.ended[rank].error if rank in self.ended else (rank, group) in self._left)
        }

    def _join(self, rank: int, call: Call) -> None:
        if call.name in ("send", "recv"):
            meeting, comparable = self._message(rank, call)
        else:
            meeting, comparable = self._collective(rank, call), True
        self._open[meeting] = None
        self._by_token.setdefault((rank, call.token), []).append(meeting)
        self._losses.met(call, next(iter(meeting.calls.values())))
        if comparable:
            self._compare(rank, meeting)

    def _make(self, rank: int, made: Made) -> None:
        """Compares calls of new_group. A rank that never calls it may not need the group."""
        key, members = (made.group, made.call.group), made.call.members
        meeting = self._made.setdefault(key, Meeting(members, len(members)))
        meeting.calls[rank] = made.call
        if meeting.full:
            del self._made[key]
        self._compare(rank, meeting)

    def _compare(self, rank: int, meeting: Meeting) -> None:
        if self._disputed is None and disagreements.differs(rank, meeting.calls):
            finding = disagreements.mismatch(meeting.calls)
            if self._excused(finding):
                self.silenced[finding.variant] = finding
            else:
                self._disputed = meeting

    def _collective(self, rank: int, call: Call) -> Meeting:
        key = call.group, call.members, self._launched[rank, call.group, call.members]
        self._launched[rank, call.group, call.members] += 1
        meeting = self._collectives.setdefault(key, Meeting(call.members, len(call.members)))
        meeting.calls[rank] = call
        if meeting.full:
            del self._collectives[key]
        return meeting

    def _message(self, rank: int, call: Call) -> tuple[Meeting, bool]:
        receiver = call.peer if call.name == "send" and call.peer is not None else rank
        key = call.group, receiver, call.tag
        if call.peer is None:
            # Which message such a recv takes is not known, so from here on they are only counted.
            self._any_source.add(key)
        self._recent_messages[rank, call.token] = call
        if len(self._recent_messages) > _RECENT_MESSAGES * len(call.members):
            del self._recent_messages[next(iter(self._recent_messages))]
        loose, waiting = key in self._any_source, self._messages[key]
        sender, other = (rank, "recv") if call.name == "send" else (call.peer, "send")
        fitting = (each for each in waiting if each[0] == other and (loose or each[1] == sender))
        if (queue := next(fitting, None)) is not None:
            meeting = waiting[queue].popleft()
            if not waiting[queue]:
                del waiting[queue]
        else:
            meeting = Meeting(call.members if call.peer is None else (rank, call.peer), 2)
            waiting.setdefault((call.name, sender), deque()).append(meeting)
        if not waiting:
            del self._messages[key]
        meeting.calls[rank] = call
        return meeting, not loose

    def _behind(self, meeting: Meeting) -> list[Meeting]:
        """Returns the meetings that must end first, since they are ahead on a member's stream."""
        return [
            earlier
            for rank, call in meeting.calls.items()
            for token in call.after
            for earlier in self._by_token.get((rank, token), ())
            if earlier.calls[rank].name.startswith(_NEEDS_ALL)
        ]

    def _hopeless(self, rank: int, doomed: set[Meeting]) -> Meeting | None:
        """Returns a meeting that blocks the rank for good, if all its threads are blocked so."""
        causes = []
        for tokens in self.stuck[rank].threads:
            awaited = (m for token in sorted(tokens) for m in self._by_token.get((rank, token), ()))
            causes.append(next((meeting for meeting in awaited if meeting in doomed), None))
        return causes[0] if all(causes) else None

    def _doomed(self, blocked: set[int]) -> set[Meeting]:
        """The meetings that cannot end even if every rank outside `blocked` does its part."""
        doomed = set(self._open)
        before = None
        while before != len(doomed):
            before = len(doomed)
            for meeting in self._open:
                able = set(meeting.missing) - blocked - self._gone(meeting)
                can_fill = len(meeting.calls) + len(able) >= meeting.size
                if can_fill and doomed.isdisjoint(self._behind(meeting)):
                    doomed.discard(meeting)
        return doomed

    @staticmethod
    def _described(rank: int, meeting: Meeting) -> tuple[Call, tuple[int, ...]]:
        return meeting.calls[rank], tuple(meeting.missing)
