"""Findings, and the source lines and moments that they point at."""

import re
from dataclasses import dataclass, field
from itertools import takewhile
from typing import NamedTuple

# These rules are hazards that are not certain faults. They fail a run only with --strict.
WARNINGS = ("unordered-launch", "reduce-leftover")
RULES = (
    "use-before-wait",
    "write-in-flight",
    "free-in-flight",
    "stream-race",
    "never-waited",
    "crosses-capture",
    "escapes-capture",
    "rank-mismatch",
    "deadlock",
    "strided-buffer",
    "stale-graph",
    "overlapping-buffers",
    "lost-result",
    "lost-write",
    "hidden-write",
    "replica-drift",
    *WARNINGS,
)
# Under these rules a correct helper gets a finding from what its caller passes or leaves out.
_CALLERS_FAULT = (
    *("never-waited", "rank-mismatch", "deadlock", "strided-buffer", "overlapping-buffers"),
    *("lost-result", "lost-write", "replica-drift"),
)
_LIBRARY_CALLERS = 3

_IGNORE = re.compile(r"#\s*graphfence:\s*ignore\[([^\]]*)\]")


class Frame(NamedTuple):
    """One frame of a call stack.

    `kind` is `user`, `library`, or `base` for PyTorch and Python, whose `source` is not kept.
    """

    file: str
    line: int
    function: str = ""
    kind: str = "user"
    source: str = ""


@dataclass(frozen=True, slots=True)
class Location:
    """A line of the user's source, with the call stack that led through it, innermost first.

    `within` names the kernel or the library frame that ran for that line. `scratch` marks an access
    to a buffer that the compiler allocated and the source never names. In a backward pass, `node`
    is autograd's node and `forward` is the line that created it.
    """

    file: str
    line: int
    source: str = ""
    within: str = ""
    scratch: bool = False
    stack: tuple[Frame, ...] = field(default=(), compare=False, repr=False)
    node: str = field(default="", compare=False)
    forward: Frame | None = field(default=None, compare=False)

    @property
    def origin(self) -> Frame:
        """The innermost frame outside PyTorch. For autograd's own ops, that of the forward pass."""
        if self.forward and self.stack and self.stack[0].function == "_engine_run_backward":
            return self.forward
        outside = (frame for frame in self.stack if frame.kind != "base")
        return next(outside, None) or Frame(self.file, self.line, source=self.source)

    def silences(self, rule: str) -> bool:
        comments = _IGNORE.findall(f"{self.source}\n{self.origin.source}")
        return any(rule in re.split(r"[\s,]+", rules) for rules in comments)


UNKNOWN = Location("<unknown>", 0)


@dataclass(frozen=True, slots=True)
class Site:
    """One access, launch or wait of a finding, as first seen. `at` is a Unix time."""

    role: str
    location: Location
    rank: int
    lane: str
    at: float
    detail: str = ""
    op: str = ""

    @property
    def origin(self) -> Frame:
        """The frame that is responsible for this site.

        A library frame that only returns a launch's handle acts for its caller and is skipped.
        DeepSpeed, for one, sends every launch through the same wrapper.
        """
        origin = self.location.origin
        if self.role != "launch" or not _passes_on(origin):
            return origin
        outside = (frame for frame in self.location.stack if frame.kind != "base")
        return next((frame for frame in outside if not _passes_on(frame)), origin)


def _passes_on(frame: Frame) -> bool:
    return frame.kind == "library" and frame.source.startswith("return ")


class Buffer(NamedTuple):
    """The bytes that a finding is about. Its message calls them `label`."""

    space: str | int
    start: int
    end: int
    label: str


class Column(NamedTuple):
    """The latest collectives of ranks that launched alike. Columns are shown side by side."""

    ranks: tuple[int, ...]
    rows: tuple[str, ...]


@dataclass(frozen=True, slots=True)
class Finding:
    """One cause, however often it was hit. `counts` has an entry for each of `ranks`.

    `tests` are the tests that hit it, and `history` shows what led to a fault across ranks.

    The last four fields serve baselines. `aspect` says what differs between the ranks, in words
    that do not depend on their number. A finding `follows` if it is reported only when an earlier
    one is in the baseline, such as a second access to a collective that has already raced.
    `fingerprint` names the cause and `entry` the variant; both are set when reports are merged.
    """

    rule: str
    ranks: tuple[int, ...]
    counts: tuple[int, ...]
    message: str
    sites: tuple[Site, ...]
    help: str
    buffer: Buffer | None = None
    tests: tuple[str, ...] = ()
    history: tuple[Column, ...] = ()
    aspect: str = ""
    follows: bool = False
    fingerprint: str = ""
    entry: str = ""

    @property
    def parties(self) -> list[Site]:
        """The sites that are at fault. A wait, or a replica's use, is shown only for context."""
        return [site for site in self.sites if site.role not in ("wait", "use")] or list(self.sites)

    @property
    def cause(self) -> tuple[object, ...]:
        """The key that two findings share when they are the same fault.

        It includes `silenced`, so that a comment on one caller's line does not silence a library's
        fault for its other callers.
        """
        origins = frozenset(site.origin[:2] for site in self.parties)
        return self.rule, origins, self.silenced

    @property
    def callers(self) -> list[tuple[Frame, ...]]:
        """The call stacks that a baseline tells apart: the user's frames and a few of libraries."""
        if self.rule not in _CALLERS_FAULT:
            return []
        stacks = []
        for site in self.parties:
            frames = [frame for frame in site.location.stack if frame.kind != "base"]
            # Library frames outside the user's are those of a launcher or of pytest.
            inner = takewhile(lambda frame: frame.kind == "library", frames[:_LIBRARY_CALLERS])
            stacks.append((*inner, *(frame for frame in frames if frame.kind == "user")))
        return stacks

    @property
    def variant(self) -> tuple[object, ...]:
        """The cause, with the way it was reached. A baseline accepts each variant separately."""
        return self.cause, frozenset(self.callers), self.aspect

    @property
    def silenced(self) -> bool:
        return any(site.location.silences(self.rule) for site in self.sites)


@dataclass(frozen=True, slots=True)
class Span:
    """A collective from its launch to its first wait, or a replay. `end` is None without a wait."""

    rank: int
    lane: str
    name: str
    location: Location
    start: float
    end: float | None
