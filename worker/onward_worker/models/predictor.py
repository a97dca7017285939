"""A prediction layer (MTP): from a hidden state and the token after it, the token after that."""

import torch
from torch import Tensor

from onward_worker.kernels.ops import KVCacheSpec
from onward_worker.layers.context import Context
from onward_worker.layers.dense import Linear
from onward_worker.models.base import Model
from onward_worker.models.decoder import Decoder, decode, paged_specs
from onward_worker.weights.checkpoint import Checkpoint


class Predictor(Model):
    """Stored as one more layer of its decoder, whose embedding and head it shares."""

    lookahead = 1
    shows_hidden = True

    def __init__(self, decoder: Decoder, checkpoint: Checkpoint) -> None:
        index, width = decoder.config.num_hidden_layers, decoder.config.hidden_size
        super().__init__(decoder.config.model_copy(update={"num_hidden_layers": 1}), checkpoint, 0)
        name = f"{decoder.root}layers.{index}"
        self._token_norm = decoder.load_norm(checkpoint, f"{name}.enorm")
        self._hidden_norm = decoder.load_norm(checkpoint, f"{name}.hnorm")
        self._join = Linear(checkpoint, 2 * width, {f"{name}.eh_proj": width}, "attention")
        self._layer = decoder.load_layer(checkpoint, index)
        self._norm = decoder.load_norm(checkpoint, f"{name}.shared_head.norm")
        self.embed, self.head = decoder.embed, decoder.head

    @classmethod
    def of(cls, decoder: Decoder, checkpoint: Checkpoint) -> "Predictor | None":
        name = f"{decoder.root}layers.{decoder.config.num_hidden_layers}.eh_proj.weight"
        return cls(decoder, checkpoint) if name in checkpoint else None

    @property
    def kv_cache_specs(self) -> list[KVCacheSpec]:
        return paged_specs([self._layer], super().kv_cache_specs[0])

    def embed_inputs(self, token_ids: Tensor, rows: Tensor) -> Tensor:
        parts = [self._token_norm(None, self.embed(token_ids)), self._hidden_norm(None, rows)]
        joined: Tensor = self._join(torch.cat(parts, dim=1))
        return joined

    def forward(self, residual: Tensor, context: Context) -> Tensor:
        return decode([self._layer], self._norm, residual, context, all_rows=True)
