"""The logits at a range of a prompt's positions: whole rows, or a few values from each."""

import math
from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from onward.engine.budget import Reservation
from onward.engine.request import Caller, Rows, Usage
from onward.engine.stream import RequestStream
from onward.generation.served_model import ServedModel
from onward_protocol.arrays import ceil_div
from onward_protocol.errors import WorkerError
from onward_protocol.limits import Task
from onward_protocol.requests import Submit
from onward_protocol.sampling import NOT_FINITE_REASON
from onward_protocol.selection import LogitQuery

_WINDOW_VALUES = 1 << 22

Tensors = dict[str, NDArray[Any]]
"""By name. Each has one entry for each position."""


class TensorLayout(NamedTuple):
    dtype: type[np.int32 | np.float32]
    shape: tuple[int, ...]


@dataclass(frozen=True)
class LogitRows:
    model: ServedModel
    token_ids: list[int]
    positions: range
    query: LogitQuery | None
    """None asks for whole rows. Its `picks` have a row for each of `positions`."""
    caller: Caller
    usage: Usage

    def layouts(self) -> dict[str, TensorLayout]:
        """Of the tensors that the blocks add up to."""
        rows, query = len(self.positions), self.query
        if query is None:
            return {
                "logits": TensorLayout(np.float32, (rows, self.model.engine.limits().vocab_size))
            }
        layouts = {
            "top_logits": TensorLayout(np.float32, (rows, query.top_k)),
            "top_token_ids": TensorLayout(np.int32, (rows, query.top_k)),
            "picked_logits": TensorLayout(np.float32, (rows, query.picks.shape[1])),
            "log_sum_exp": TensorLayout(np.float32, (rows,)),
        }
        return {name: layout for name, layout in layouts.items() if all(layout.shape)}

    async def whole(self) -> Tensors:
        tensors = {name: np.empty(shape, dtype) for name, (dtype, shape) in self.layouts().items()}
        filled = 0
        async with aclosing(self.blocks()) as blocks:
            async for block in blocks:
                for name, values in block.items():
                    tensors[name][filled : filled + len(values)] = values
                filled += len(values)
        return tensors

    async def blocks(self, reservation: Reservation | None = None) -> AsyncGenerator[Tensors]:
        """Consecutive rows, as they are computed.

        They are asked for a window at a time, so that a slow reader holds little memory, or
        two if there is room to spare. The prefix cache spares each the work of those before it.
        """
        layouts, positions = self.layouts(), self.positions
        row_values = sum(math.prod(shape[1:]) for _, shape in layouts.values())
        window_rows = max(_WINDOW_VALUES // row_values, 1)
        block_size = self.model.engine.limits().block_size

        def window(first: int) -> range:
            """It ends with a block, or the next one would compute that block again."""
            stop = ceil_div(positions[first] + window_rows, block_size) * block_size
            return range(positions[first], min(stop, positions.stop))

        # A selection's other tensors wait for the whole of its first.
        kept = len(positions) if self.query else len(window(0))
        reservation, nbytes = reservation or Reservation(), 4 * row_values * kept
        async with RequestStream(
            self.model.engine,
            self.caller,
            Task.GENERATE,
            self.usage,
            outputs=1,
            reservation=reservation,
            nbytes=nbytes,
            max_batch_rows=1,
        ) as stream:
            is_ahead = kept == len(positions) or reservation.take_spare(nbytes)
            await self._submit(stream, window(0))
            received = 0
            async for [rows] in stream:
                if not received:
                    self.usage.cached_tokens = rows.sequence.cached_tokens
                received += len(rows.span)
                is_due = rows.finish and received < len(positions)
                if is_due and is_ahead:
                    await self._submit(stream, window(received))
                block = _extract(rows, layouts)
                del rows  # It keeps the other requests' rows of its step.
                if received == len(positions):
                    stream.metrics.finish()
                yield block
                if is_due and not is_ahead:
                    await self._submit(stream, window(received))

    async def _submit(self, stream: RequestStream, window: range) -> None:
        query, offset = self.query, window.start - self.positions.start
        if query is not None:
            query = LogitQuery(query.top_k, query.picks[offset : offset + len(window)])
        prompt = np.array(self.token_ids[: window.stop], np.int32)
        await stream.submit([(0, Submit(prompt, window.start, query=query))])


def _extract(rows: Rows, layouts: dict[str, TensorLayout]) -> Tensors:
    """Copies rows that share their step, since a view would keep the others' rows too."""
    output, span = rows.output, slice(rows.span.start, rows.span.stop)
    sources: dict[str, Any] = {"logits": output.logits}
    if selected := output.selected:
        sources["top_logits"], sources["top_token_ids"] = selected.top_logits, selected.top_tokens
        sources["picked_logits"] = selected.picked_logits
        sources["log_sum_exp"] = selected.log_sum_exp
    block = {}
    for name, (_, shape) in layouts.items():
        own = sources[name][(span, *map(slice, shape[1:]))]
        block[name] = own.copy() if own.size < sources[name].size else own
    if not all(np.isfinite(values).all() for values in block.values()):
        raise WorkerError(NOT_FINITE_REASON)
    return block
