"""What the user has asked of a check, and how long the checker waits for things."""

from dataclasses import dataclass, replace

from graphfence.checker.analysis.findings import WARNINGS, Finding
from graphfence.checker.analysis.outcome import Report
from graphfence.checker.report.fingerprints import unnumbered, variant_suffix
from graphfence.checker.report.merge import combined
from graphfence.codec import Codec

_RACES = ("use-before-wait", "write-in-flight", "free-in-flight", "stream-race")
_OLD_BASELINE = (
    "that nothing new hides behind a known finding: a baseline of version 1 cannot tell, so write "
    "it again with --write-baseline"
)


@dataclass(frozen=True, slots=True)
class Waits:
    """The checker's waits, in seconds. Tests shorten them."""

    # Between a rank's looks at its own threads.
    sample: float = 0.25
    # How long a rank must stay blocked on the same calls before it tells the watcher.
    stuck: float = 1.25
    # How long a fault across ranks must stand before the job is stopped. Meanwhile the other ranks
    # arrive at a mismatch, and a rank that left its group on the way out of a crash says so.
    confirm: float = 1.0
    # How long the ranks may hang after a fault that is known or ignored.
    hang: float = 5.0
    # After one rank has failed, the others may still reach a finding, or turn out to have failed
    # first. A rank of a checking() block gets the same time to leave it after a fatal fault.
    after_failure: float = 1.5
    # How long the processes that a program has started may outlive it.
    linger: float = 5.0


@dataclass(frozen=True, slots=True)
class Settings:
    """The options of a check.

    `replicas` compares parameters at every step, not only the first few. `steps` has the first step
    to check, and the first not to check or None. `known` has the keys of a baseline's entries.
    """

    replicas: bool = False
    strict: bool = False
    ignored: tuple[str, ...] = ()
    steps: tuple[int, int | None] = (0, None)
    timeout: float | None = None
    known: tuple[str, ...] = ()
    baseline_version: int = 2
    writes_baseline: bool = False
    waits: Waits = Waits()

    @property
    def uses_baseline(self) -> bool:
        return bool(self.known) or self.writes_baseline

    def excuses(self, fault: Finding) -> bool:
        """Whether the ranks should go on past this fault between them, if they can."""
        if fault.silenced or fault.rule in self.ignored or self.writes_baseline:
            return True
        if not self.known:
            return False
        name = unnumbered(fault)
        return name in self.known or name + variant_suffix(fault) in self.known

    def judge(self, report: Report) -> Report:
        """Returns the merged report without what is ignored or known, and with each cause once."""
        keys, is_old = set(self.known), self.baseline_version == 1
        known, new = set(), []
        for finding in report.findings + report.warnings:
            if finding.rule in self.ignored:
                continue
            # Version 1 stored neither variants nor followers, so its entries stand for theirs.
            if finding.entry in keys or finding.fingerprint in keys:
                known.add(finding.fingerprint)
            elif not (finding.follows and is_old):
                new.append(finding)
        if not self.writes_baseline:
            new = combined(self._without_consequences(new), key=lambda finding: finding.cause)
        trusted = report.coverage.trusted + ((_OLD_BASELINE,) if known and is_old else ())
        return replace(
            report,
            findings=tuple(finding for finding in new if finding.rule not in WARNINGS),
            warnings=tuple(finding for finding in new if finding.rule in WARNINGS),
            coverage=replace(report.coverage, trusted=trusted),
            strict=self.strict,
            known=len(known),
        )

    def _without_consequences(self, findings: list[Finding]) -> list[Finding]:
        """Leaves out what only follows from other findings that fail the run anyway."""
        if any(not (finding.follows or finding.rule in WARNINGS) for finding in findings):
            findings = [finding for finding in findings if not finding.follows]
        if not self.replicas and any(finding.rule in _RACES for finding in findings):
            # Whether a race makes the replicas drift depends on timing.
            findings = [finding for finding in findings if finding.rule != "replica-drift"]
        return findings


DEFAULTS = Settings()
SETTINGS = Codec([Settings, Waits])
