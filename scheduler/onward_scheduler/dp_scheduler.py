"""The schedulers of data ranks that share experts, stepping together. Usually there is just one."""

from dataclasses import fields, replace

import numpy as np

from onward_protocol.experts import ExpertLoad, ParallelInput
from onward_protocol.forward import ForwardInput, ForwardOutput
from onward_protocol.limits import WorkerInfo
from onward_protocol.parallel import Rank
from onward_protocol.requests import PrefillStart, RequestFailure, SchedulerStats, Submit
from onward_scheduler.eplb import ExpertBalancer
from onward_scheduler.scheduler import Report, Scheduler


class DPScheduler:
    """Like a `Scheduler`, but a step is a batch for each data rank, and an output from each."""

    def __init__(self, limits: WorkerInfo, layout: Rank) -> None:
        self._ranks = [Scheduler(limits) for _ in range(layout.data_size)]
        self._experts = ExpertBalancer(layout) if limits.has_experts else None

    def submit(self, request: Submit) -> list[Report]:
        if not 0 <= request.data_rank < len(self._ranks):
            return [RequestFailure(request.request_id, f"no data rank {request.data_rank}")]
        return self._ranks[request.data_rank].submit(request)

    def cancel(self, request_id: int) -> None:
        for rank in self._ranks:
            rank.cancel(request_id)

    def schedule(self) -> list[ForwardInput] | None:
        ranks, experts = self._ranks, self._experts
        others_stream = len(ranks) > 1 and any(rank.is_streaming for rank in ranks)
        own = [rank.schedule(others_stream=others_stream) for rank in ranks]
        # Once all is served, one empty step fetches the rest of the experts' load.
        idle = not any(own)
        if idle and not (experts and experts.uncollected_steps and not self._has_requests()):
            return None
        batches = [batch or rank.schedule_empty() for rank, batch in zip(ranks, own, strict=True)]
        if experts and (group := experts.next_group(collect=idle)):
            batches = [replace(batch, experts=group) for batch in batches]
        if len(ranks) > 1:
            parallel = ParallelInput(
                np.array([len(batch.token_ids) for batch in batches], np.int32)
            )
            batches = [replace(batch, parallel=parallel) for batch in batches]
        return batches

    def prefill_starts(self) -> list[PrefillStart]:
        """Of the step last scheduled."""
        return [start for rank in self._ranks if (start := rank.in_flight[-1].prefill_start())]

    def complete(self, outputs: list[ForwardOutput]) -> list[Report | ExpertLoad]:
        reports: list[Report | ExpertLoad] = []
        for rank, output in zip(self._ranks, outputs, strict=True):
            reports += rank.complete(output)
        # Every rank routes every token, so the first knows the whole load.
        if self._experts and (load := self._experts.complete(outputs[0])):
            reports.append(load)
        return reports

    def stats(self) -> SchedulerStats:
        if len(self._ranks) == 1:
            return self._ranks[0].stats()
        each = [rank.stats() for rank in self._ranks]
        sums = {f.name: sum(getattr(stats, f.name) for stats in each) for f in fields(each[0])}
        total = SchedulerStats(**sums)
        return replace(total, steps=each[0].steps, cache_usage=total.cache_usage / len(each))

    def _has_requests(self) -> bool:
        return any(rank.sequences for rank in self._ranks)
