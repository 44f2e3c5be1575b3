"""What an engine counts."""

from dataclasses import dataclass


@dataclass(slots=True)
class Statistics:
    """The first four are of this moment, and the others count from the start."""

    waiting: int = 0
    running: int = 0
    cache_tokens: int = 0
    used_tokens: int = 0
    prompt_tokens: int = 0
    cached_tokens: int = 0
    new_tokens: int = 0
    preemptions: int = 0
    steps: int = 0
    compile_seconds: float = 0.0
    # One sequence's part in one step after its prompt.
    decodes: int = 0
    drafted_tokens: int = 0
    kept_drafts: int = 0

    @property
    def tokens_per_step(self) -> float:
        """That a sequence keeps. The steps that drafted nothing count too."""
        return 1 + self.kept_drafts / max(self.decodes, 1)
