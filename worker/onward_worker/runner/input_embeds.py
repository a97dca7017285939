"""The embeddings that a step is given instead of looking them up: images, and ready rows."""

from collections import OrderedDict
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from onward_protocol.arrays import I32
from onward_protocol.errors import ProtocolError
from onward_protocol.forward import ForwardInput
from onward_protocol.multimodal import ImageItem
from onward_worker.models.base import Model
from onward_worker.runner.buffers import StepBuffer

CACHED_IMAGE_TOKENS = 16_384


class InputEmbeds:
    """Makes them before the step, which then only puts `rows` in their tokens' places."""

    def __init__(self, model: Model, most_tokens: int, device: torch.device) -> None:
        self.rows = torch.empty(most_tokens, model.config.hidden_size, device=device)
        self._model = model
        self._encoded: OrderedDict[int, Tensor] = OrderedDict()
        """By key, least recently used first."""
        self._encoded_tokens = 0

    def load(self, batch: ForwardInput, buffer: StepBuffer) -> I32:
        """Fills `rows`, and returns the index of the token that each one replaces."""
        token_indices = np.zeros(0, np.int32)
        for indices, rows in self._parts(batch, buffer):
            place = self.rows[len(token_indices) :][: len(indices)]
            if len(place) < len(indices):
                raise ProtocolError("images and input embeddings overlap")
            place.copy_(rows)
            token_indices = np.append(token_indices, indices)
        return token_indices

    def _parts(self, batch: ForwardInput, buffer: StepBuffer) -> Iterator[tuple[I32, Tensor]]:
        if batch.embedding is not None and (inputs := batch.embedding.inputs) is not None:
            token_ids = buffer.upload(batch.token_ids[inputs.token_indices].clip(0))
            rows = buffer.upload(inputs.rows.copy())
            yield inputs.token_indices, self._model.embed_inputs(token_ids, rows)
        lens = batch.attention.query_lens
        for item in batch.multimodal.images if batch.multimodal else ():
            start = batch.attention.cached_lens.item(item.sequence)
            first = max(item.offset, start)
            stop = min(item.offset + item.length, start + lens.item(item.sequence))
            indices = np.arange(first, stop, dtype=np.int32) + (lens[: item.sequence].sum() - start)
            yield indices, self._encode(item, buffer)[first - item.offset : stop - item.offset]

    def _encode(self, item: ImageItem, buffer: StepBuffer) -> Tensor:
        if item.key not in self._encoded:
            self._encoded[item.key] = self._model.embed_image(buffer.upload(item.pixels.copy()))
            self._encoded_tokens += len(self._encoded[item.key])
        self._encoded.move_to_end(item.key)
        while self._encoded_tokens > CACHED_IMAGE_TOKENS and len(self._encoded) > 1:
            self._encoded_tokens -= len(self._encoded.popitem(last=False)[1])
        if len(rows := self._encoded[item.key]) != item.length:
            raise ProtocolError(f"an image has {len(rows)} tokens, not {item.length}")
        return rows
