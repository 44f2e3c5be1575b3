"""What the checker has to say: findings, and the places and moments that they point at."""

import re
from dataclasses import dataclass

# What is hazardous and not certain.
WARNINGS = ("unordered-launch", "reduce-leftover")
RULES = (
    "use-before-wait",
    "write-in-flight",
    "free-in-flight",
    "stream-race",
    "never-waited",
    "crosses-capture",
    "rank-mismatch",
    "deadlock",
    "strided-buffer",
    "stale-graph",
    "overlapping-buffers",
    "lost-result",
    "hidden-write",
    "replica-drift",
    *WARNINGS,
)

_IGNORE = re.compile(r"#\s*graphfence:\s*ignore\[([^\]]*)\]")


@dataclass(frozen=True, slots=True)
class Location:
    """A line of the user's source. `within` names the kernel or library frame that ran for it.

    `scratch` marks an access to a buffer that the compiler placed, and the source never names.
    """

    file: str
    line: int
    source: str = ""
    within: str = ""
    scratch: bool = False

    def silences(self, rule: str) -> bool:
        return any(rule in re.split(r"[\s,]+", rules) for rules in _IGNORE.findall(self.source))


UNKNOWN = Location("<unknown>", 0)


@dataclass(frozen=True, slots=True)
class Site:
    """One party to a finding, as it was first seen. `at` is in seconds since the epoch."""

    role: str
    location: Location
    rank: int
    lane: str
    at: float
    detail: str = ""


@dataclass(frozen=True, slots=True)
class Finding:
    """One cause, however often it was hit. `counts` has an entry for each of `ranks`."""

    rule: str
    ranks: tuple[int, ...]
    counts: tuple[int, ...]
    message: str
    sites: tuple[Site, ...]
    help: str

    @property
    def cause(self) -> tuple[object, ...]:
        """What two findings share when they are the same fault. The wait is only context."""
        places = (site.location for site in self.sites if site.role != "wait")
        return (self.rule, frozenset((place.file, place.line) for place in places))

    @property
    def silenced(self) -> bool:
        return any(site.location.silences(self.rule) for site in self.sites)


@dataclass(frozen=True, slots=True)
class Span:
    """A collective from its launch to its first wait, or a replay. No `end`: never waited."""

    rank: int
    lane: str
    name: str
    location: Location
    start: float
    end: float | None
