"""What `/metrics` shows."""

from collections.abc import Callable, Iterator
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

# By the field of the engine's statistics.
_GAUGES = {
    "waiting": ("requests_waiting", "Sequences in the queue."),
    "running": ("requests_running", "Sequences that hold pages."),
    "cache_tokens": ("cache_tokens", "The size of the cache."),
    "used_tokens": ("cache_used_tokens", "The part of the cache that running sequences hold."),
    "tokens_per_step": (
        "tokens_per_step",
        "That a sequence has kept, on average. 1 with no draft.",
    ),
}
_COUNTERS = {
    "prompt_tokens": ("prompt_tokens", "Prompt tokens, cached or not."),
    "cached_tokens": ("cache_hit_tokens", "Prompt tokens that were found in the cache."),
    "new_tokens": ("generated_tokens", "Tokens generated."),
    "preemptions": ("preemptions", "Times that a sequence gave up its pages to a full cache."),
    "steps": ("steps", "Steps of the engine."),
    "decodes": ("decodes", "Steps after the prompt, counted once for each sequence."),
    "drafted_tokens": ("drafted_tokens", "Tokens drafted."),
    "kept_drafts": ("kept_draft_tokens", "Tokens that drafts have gained."),
}
_SECONDS = [round(base * 10.0**power, 4) for power in range(-3, 2) for base in (1, 2, 3, 5, 7.5)]


class Metrics(Collector):
    def __init__(self, statistics: Callable[[], Any]) -> None:
        """`statistics` gives None while the model loads."""
        self._statistics = statistics
        self.registry = registry = CollectorRegistry()
        self.first_token = Histogram(
            "graphfence_time_to_first_token_seconds",
            "From a request's arrival to a sequence's first token.",
            buckets=_SECONDS,
            registry=registry,
        )
        self.between_tokens = Histogram(
            "graphfence_time_between_tokens_seconds",
            "From one token of a sequence to the next.",
            buckets=_SECONDS,
            registry=registry,
        )
        self.requests = Counter(
            "graphfence_requests",
            "Requests for completions, by how they ended. 499: the client left.",
            ["status"],
            registry=registry,
        )
        ProcessCollector(registry=registry)
        registry.register(self)

    def collect(self) -> Iterator[Metric]:
        if (now := self._statistics()) is None:
            return
        for family, names in ((GaugeMetricFamily, _GAUGES), (CounterMetricFamily, _COUNTERS)):
            for field, (name, meaning) in names.items():
                yield family(f"graphfence_{name}", meaning, value=getattr(now, field))
