"""Prometheus metrics, under vLLM's names wherever it has one."""

import time
from collections.abc import Callable
from typing import Any, TypeVar

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, disable_created_metrics

from onward.engine.request import Usage
from onward_protocol.experts import ExpertLoad
from onward_protocol.requests import STAGES, SchedulerStats, StageTimes

_SECONDS = [float(f"{digits}e{power}") for power in range(-3, 3) for digits in (1, 2, 3, 5, 7.5)]
_STAGE_SECONDS = [float(f"{digits}e{power}") for power in range(-5, 1) for digits in (1, 2, 5)]
_COUNTERS = {
    "steps": ("onward:steps", "Model steps."),
    "preemptions": ("vllm:num_preemptions", "Requests set aside to free KV cache."),
    "prefix_queried_tokens": ("vllm:prefix_cache_queries", "Tokens sought in the prefix cache."),
    "prefix_hit_tokens": ("vllm:prefix_cache_hits", "Tokens found in the prefix cache."),
    "drafts": ("vllm:spec_decode_num_drafts", "Runs of draft tokens validated."),
    "drafted_tokens": ("vllm:spec_decode_num_draft_tokens", "Draft tokens validated."),
    "accepted_tokens": ("vllm:spec_decode_num_accepted_tokens", "Draft tokens accepted."),
}
_STATUSES = (200, 400, 401, 408, 429, 500, 503)
"""Counted from zero, or a rate would miss the first of each."""

Kind = TypeVar("Kind", Counter, Gauge, Histogram)


class Metrics:
    def __init__(self, model_name: str) -> None:
        disable_created_metrics()  # type: ignore[no-untyped-call]
        self._model_name, self.registry = model_name, CollectorRegistry()
        self._counters = {field: self._one(Counter, *about) for field, about in _COUNTERS.items()}
        self.running = self._one(Gauge, "vllm:num_requests_running", "Requests being computed.")
        self.cache_usage = self._one(
            Gauge, "vllm:kv_cache_usage_perc", "Share of the KV cache in use, from 0 to 1."
        )
        self.waiting = self._one(Gauge, "vllm:num_requests_waiting", "Requests in the queue.")
        self.pending_replies = self._one(
            Gauge, "onward:pending_reply_bytes", "Memory of replies being made or not yet read."
        )
        self.restarts = self._one(Counter, "onward:replica_restarts", "Replicas lost.")
        self.prompt_tokens = self._one(Counter, "vllm:prompt_tokens", "Prompt tokens accepted.")
        self.generated_tokens = self._one(Counter, "vllm:generation_tokens", "Tokens generated.")
        self.queue_time = self._wait("vllm:request_queue_time_seconds", "first step")
        self.first_token = self._wait("vllm:time_to_first_token_seconds", "first token")
        self.next_token = self._wait("vllm:inter_token_latency_seconds", "later token")
        self.latency = self._wait("vllm:e2e_request_latency_seconds", "whole answer")

        ends = self._family(Counter, "vllm:request_success", "Requests ended.", "finished_reason")
        self.finished = {why: ends.labels(model_name, why) for why in ("stop", "length", "abort")}
        about = ("onward:step_stage_seconds", "Seconds in each stage of a step.", "stage")
        stages = self._family(Histogram, *about, buckets=_STAGE_SECONDS)
        self._stages = [stages.labels(model_name, stage) for stage in STAGES]
        about = ("onward:expert_tokens", "Tokens routed to each expert.", "layer")
        self._experts = self._family(Counter, *about, "expert")
        about = ("onward:expert_rank_tokens", "Tokens routed to each rank's experts.", "layer")
        self._expert_ranks = self._family(Counter, *about, "rank")
        self._expert_moves = self._one(Counter, "onward:expert_moves", "Experts moved or copied.")
        self._up = self._family(Gauge, "onward:replica_up", "1 while it serves.", "replica")
        self._sent = self._family(Gauge, "onward:replica_sequences", "Sequences on it.", "replica")
        self._responses = self._family(Counter, "onward:http_responses", "API replies.", "status")
        for status in _STATUSES:
            self._responses.labels(model_name, status)

    def watch_replica(
        self, index: int, is_up: Callable[[int], bool], count_sequences: Callable[[int], int]
    ) -> None:
        self._up.labels(self._model_name, index).set_function(lambda: is_up(index))
        self._sent.labels(self._model_name, index).set_function(lambda: count_sequences(index))

    def record_stats(self, stats: SchedulerStats, previous: SchedulerStats) -> None:
        for field, counter in self._counters.items():
            if increase := getattr(stats, field) - getattr(previous, field):
                counter.inc(increase)

    def record_stages(self, times: StageTimes) -> None:
        for histogram, column in zip(self._stages, times.seconds.T.tolist(), strict=True):
            for seconds in column:
                histogram.observe(seconds)

    def record_expert_load(self, load: ExpertLoad) -> None:
        self._expert_moves.inc(load.moves)
        for family, table in ((self._experts, load.tokens), (self._expert_ranks, load.rank_tokens)):
            for layer, counts in enumerate(() if table is None else table.tolist()):
                for index, count in enumerate(counts if any(counts) else ()):
                    family.labels(self._model_name, layer, index).inc(count)

    def record_response(self, status: int) -> None:
        self._responses.labels(self._model_name, status).inc()

    def _family(self, kind: type[Kind], name: str, about: str, *labels: str, **more: Any) -> Kind:
        return kind(name, about, ["model_name", *labels], registry=self.registry, **more)

    def _one(self, kind: type[Kind], name: str, about: str, **more: Any) -> Kind:
        return self._family(kind, name, about, **more).labels(self._model_name)

    def _wait(self, name: str, awaited: str) -> Histogram:
        about = f"Seconds spent waiting for each {awaited}."
        return self._one(Histogram, name, about, buckets=_SECONDS)


class RequestMetrics:
    """Counts one request. Each of its outputs, such as a choice or an image, ends once."""

    def __init__(self, metrics: Metrics, usage: Usage, outputs: int) -> None:
        self._metrics, self._usage, self._unfinished = metrics, usage, outputs
        self._started = time.monotonic()
        self._last_token_times: dict[int, float] = {}

    def admit(self) -> None:
        self._metrics.prompt_tokens.inc(self._usage.prompt_tokens)

    def add_tokens(self, output: int, count: int, *, timed: bool = True) -> None:
        """Generated ones. Unless they are `timed`, they stay out of the latency histograms."""
        if not count:
            return
        now, metrics = time.monotonic(), self._metrics
        self._usage.completion_tokens += count
        metrics.generated_tokens.inc(count)
        if not timed:
            return
        if last := self._last_token_times.get(output):
            for _ in range(count):
                metrics.next_token.observe((now - last) / count)
        else:
            metrics.first_token.observe(now - self._started)
        self._last_token_times[output] = now

    def finish(self, reason: str = "stop") -> None:
        self._unfinished -= 1
        self._metrics.finished[reason].inc()
        self._metrics.latency.observe(time.monotonic() - self._started)

    def abort_unfinished(self) -> None:
        self._metrics.finished["abort"].inc(self._unfinished)
