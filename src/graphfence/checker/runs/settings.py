"""What the user has asked of a check."""

from dataclasses import dataclass, replace

from graphfence.checker.analysis.findings import Finding
from graphfence.checker.analysis.outcome import Report
from graphfence.checker.report.fingerprints import unnumbered
from graphfence.codec import Codec


@dataclass(frozen=True, slots=True)
class Settings:
    """`steps` has the first step to check, and the first not to or None.

    `known` has a baseline's fingerprints. With `surveys`, a baseline is being written.
    """

    replicas: bool = False
    strict: bool = False
    ignored: tuple[str, ...] = ()
    steps: tuple[int, int | None] = (0, None)
    timeout: float | None = None
    known: tuple[str, ...] = ()
    surveys: bool = False

    def excuses(self, fault: Finding) -> bool:
        """Whether the ranks are to go on past this fault between them, if they can."""
        if fault.silenced or fault.rule in self.ignored or self.surveys:
            return True
        return bool(self.known) and unnumbered(fault) in self.known

    def judge(self, report: Report) -> Report:
        """The merged report, without what is ignored or known."""
        heard = [f for f in report.findings + report.warnings if f.rule not in self.ignored]
        new = [finding for finding in heard if finding.fingerprint not in self.known]
        return replace(
            report,
            findings=tuple(finding for finding in report.findings if finding in new),
            warnings=tuple(finding for finding in report.warnings if finding in new),
            strict=self.strict,
            known=len(heard) - len(new),
        )


DEFAULTS = Settings()
SETTINGS = Codec([Settings])
