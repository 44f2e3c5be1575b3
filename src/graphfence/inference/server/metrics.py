"""The Prometheus metrics that `/metrics` serves."""

from collections.abc import Callable, Iterator
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

# Each metric's name and help text, keyed by its field in the engine's `Statistics`.
_GAUGES = {
    "waiting": ("requests_waiting", "Sequences that are waiting to be scheduled."),
    "running": ("requests_running", "Sequences that are running."),
    "cache_tokens": ("cache_tokens", "The capacity of the KV cache, in tokens."),
    "used_tokens": ("cache_used_tokens", "KV cache in use by running sequences, in tokens."),
    "tokens_per_step": (
        "tokens_per_step",
        "Mean tokens accepted per sequence per decode step. It is 1 without a draft.",
    ),
}
_COUNTERS = {
    "prompt_tokens": ("prompt_tokens", "Prompt tokens, cached or not."),
    "cached_tokens": ("cache_hit_tokens", "Prompt tokens that were found in the prefix cache."),
    "new_tokens": ("generated_tokens", "Tokens generated."),
    "preemptions": ("preemptions", "Sequences that were preempted because the KV cache was full."),
    "steps": ("steps", "Engine steps, each of which runs one batch."),
    "decodes": ("decodes", "Decode steps, counted once for each sequence in the batch."),
    "drafted_tokens": ("drafted_tokens", "Draft tokens proposed."),
    "kept_drafts": ("kept_draft_tokens", "Draft tokens accepted."),
}
# In seconds, from 1 ms to 75 s.
_LATENCY_BUCKETS = [
    round(base * 10.0**power, 4) for power in range(-3, 2) for base in (1, 2, 3, 5, 7.5)
]


class Metrics(Collector):
    def __init__(self, statistics: Callable[[], Any]) -> None:
        """`statistics` returns None while the model loads."""
        self._statistics = statistics
        self.registry = registry = CollectorRegistry()
        self.first_token = Histogram(
            "graphfence_time_to_first_token_seconds",
            "Time from a request's arrival to the first token of each of its sequences.",
            buckets=_LATENCY_BUCKETS,
            registry=registry,
        )
        self.between_tokens = Histogram(
            "graphfence_time_between_tokens_seconds",
            "Time between consecutive tokens of a sequence.",
            buckets=_LATENCY_BUCKETS,
            registry=registry,
        )
        self.requests = Counter(
            "graphfence_requests",
            "Requests to the POST routes, by HTTP status. 499 means that the client disconnected.",
            ["status"],
            registry=registry,
        )
        ProcessCollector(registry=registry)
        registry.register(self)

    def collect(self) -> Iterator[Metric]:
        if (now := self._statistics()) is None:
            return
        for family, names in ((GaugeMetricFamily, _GAUGES), (CounterMetricFamily, _COUNTERS)):
            for field, (name, help_text) in names.items():
                yield family(f"graphfence_{name}", help_text, value=getattr(now, field))
