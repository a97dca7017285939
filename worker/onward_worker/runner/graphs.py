"""Decode steps replayed from a device's graphs, such as CUDA graphs."""

import bisect
import dataclasses
import sys
from typing import Any

import numpy as np
from tqdm import tqdm

from onward_protocol.control import WorkerConfig
from onward_protocol.errors import OnwardError
from onward_protocol.forward import ForwardInput
from onward_worker.kernels import layout, ops
from onward_worker.kernels.platforms import Platform
from onward_worker.runner import buckets, dummy_batches
from onward_worker.runner.buffers import StepBuffer
from onward_worker.runner.step import StepResult, TextStep

_PORTABLE_GRAPH_CONTEXT = 1024
"""Portable attention gathers the graph's whole context for every row, however short."""


def capture(
    step: TextStep, buffer: StepBuffer, platform: Platform, config: WorkerConfig
) -> "Graphs | None":
    if config.enforce_eager or not (step.model.replayable and platform.graph_class):
        return None
    if config.rank.data_size > 1:  # A graph would fix the sizes of the exchanges.
        if not config.rank.index:
            print("onward: data ranks that share experts run without graphs", file=sys.stderr)
        return None
    return Graphs(step, buffer, platform, buckets.sizes(step.limits, config.exact_graph_sizes))


class Graphs:
    """One for each bucket."""

    def __init__(
        self, step: TextStep, buffer: StepBuffer, platform: Platform, sizes: list[int]
    ) -> None:
        self._step, self._buffer = step, buffer
        self._sizes, self._context = sizes, step.limits.max_model_len
        if ops.attention.kernel is ops.attention.portable:
            self._context = min(self._context, _PORTABLE_GRAPH_CONTEXT)
        self._runtime, self._pool = platform.runtime, platform.runtime.graph_pool_handle()
        self._graph_class = getattr(platform.runtime, str(platform.graph_class))
        buffer.load(step.arrays(largest := self._dummy_batch(sizes[-1])))
        # Shared, or every graph would keep its own rows of the whole vocabulary.
        self._logits = step(buffer.live(largest)).logits
        # Largest first: the others then fit in the memory that it has taken from the pool.
        progress = tqdm(sizes[::-1], desc="Capturing graphs", leave=False)
        self._graphs = {size: self._capture(size) for size in progress}

    def run(self, batch: ForwardInput) -> StepResult | None:
        """None if the batch fits no graph. It must have no input embeds."""
        tokens = len(batch.token_ids)
        fits = tokens <= self._sizes[-1] and batch.meta.max_kv_len <= self._context
        # The rows of one chunk cannot advance a recurrent state side by side.
        in_turn = self._step.limits.num_states and batch.meta.max_query_len > 1
        if in_turn or not (fits and buckets.can_decode(batch)):
            return None
        size = self._sizes[bisect.bisect_left(self._sizes, tokens)]
        self._buffer.load(self._padded_arrays(batch, size))
        if batch.block_copy is not None:
            self._step.copy_blocks(self._buffer.live(batch))
        graph, result = self._graphs[size]
        graph.replay()
        return result

    def _padded_arrays(self, batch: ForwardInput, size: int) -> layout.Arrays:
        table = self._step.tokens
        arrays = self._step.arrays(buckets.as_decode(batch, size, table.first_spare))
        if batch.meta.max_query_len > 1:
            # A chunk's first row reads the sequence's slot, but its last row must write it.
            packed = layout.packing(batch.attention.query_lens, batch.logit_rows)
            cells = table.cells(batch, packed)["sample_cells"]
            arrays["sample_cells"] = np.append(cells, np.full(size - len(cells), table.nowhere))
        return arrays

    def _dummy_batch(self, size: int) -> ForwardInput:
        """Kernels plan for the longest context that the graph will meet."""
        batch = dummy_batches.batch(
            [1] * size, [0] * size, [1] * size, self._step.limits.block_size
        )
        return dataclasses.replace(batch, meta=buckets.decode_meta(0, size, self._context))

    def _capture(self, size: int) -> tuple[Any, StepResult]:
        batch = self._dummy_batch(size)
        self._buffer.load(self._step.arrays(batch))
        tensors = self._buffer.any_context(batch)
        self._step.forward(tensors)  # Kernels compile now, which a capture would not allow.
        graph = self._graph_class()
        try:
            with self._runtime.graph(graph, pool=self._pool):
                result = self._step.forward(tensors)
                self._logits[:size].copy_(result.logits)
        except Exception as error:
            raise OnwardError(
                f"cannot capture the graph of {size} tokens (--enforce-eager runs without "
                f"graphs): {error.__context__ or error}"
            ) from error
        return graph, result._replace(logits=self._logits)
