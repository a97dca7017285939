"""Prometheus metrics, under vLLM's names wherever it has one."""

from collections.abc import Callable, Iterator

from prometheus_client import CollectorRegistry, Counter, Histogram, disable_created_metrics
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from onward_protocol.requests import SchedulerStats

_SECONDS = [float(f"{digits}e{power}") for power in range(-3, 3) for digits in (1, 2, 3, 5, 7.5)]
_GAUGES = {
    "running": ("vllm:num_requests_running", "Requests being computed."),
    "waiting": ("vllm:num_requests_waiting", "Requests waiting for their turn."),
    "cache_usage": ("vllm:kv_cache_usage_perc", "Share of the KV cache in use, from 0 to 1."),
}
_COUNTERS = {
    "steps": ("onward:steps", "Model steps."),
    "preemptions": ("vllm:num_preemptions", "Requests set aside to free KV cache."),
    "prefix_queried_tokens": ("vllm:prefix_cache_queries", "Tokens sought in the prefix cache."),
    "prefix_hit_tokens": ("vllm:prefix_cache_hits", "Tokens found in the prefix cache."),
    "drafts": ("vllm:spec_decode_num_drafts", "Runs of draft tokens validated."),
    "drafted_tokens": ("vllm:spec_decode_num_draft_tokens", "Draft tokens validated."),
    "accepted_tokens": ("vllm:spec_decode_num_accepted_tokens", "Draft tokens accepted."),
}


class Metrics:
    def __init__(self, model_name: str, read_stats: Callable[[], SchedulerStats]) -> None:
        self._model_name, self._read_stats = model_name, read_stats
        disable_created_metrics()  # type: ignore[no-untyped-call]
        self.registry = CollectorRegistry()
        self.registry.register(self)
        self.prompt_tokens = self._counter("vllm:prompt_tokens", "Prompt tokens accepted.")
        self.generated_tokens = self._counter("vllm:generation_tokens", "Tokens generated.")
        self.first_token = self._histogram("vllm:time_to_first_token_seconds", "first token")
        self.next_token = self._histogram("vllm:inter_token_latency_seconds", "later token")
        self.latency = self._histogram("vllm:e2e_request_latency_seconds", "whole answer")
        finished = Counter(
            "vllm:request_success",
            "Requests that ended, by reason.",
            ["model_name", "finished_reason"],
            registry=self.registry,
        )
        self.finished = {
            why: finished.labels(model_name, why) for why in ("stop", "length", "abort")
        }

    def collect(self) -> Iterator[Metric]:
        stats = self._read_stats()
        for kind, table in ((GaugeMetricFamily, _GAUGES), (CounterMetricFamily, _COUNTERS)):
            for field, (name, description) in table.items():
                family = kind(name, description, labels=["model_name"])
                family.add_metric([self._model_name], getattr(stats, field))
                yield family

    def _counter(self, name: str, description: str) -> Counter:
        counter = Counter(name, description, ["model_name"], registry=self.registry)
        return counter.labels(self._model_name)

    def _histogram(self, name: str, awaited: str) -> Histogram:
        description = f"Seconds spent waiting for each {awaited}."
        histogram = Histogram(
            name, description, ["model_name"], registry=self.registry, buckets=_SECONDS
        )
        return histogram.labels(self._model_name)
