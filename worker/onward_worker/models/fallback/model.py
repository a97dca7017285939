"""transformers' model behind our `Model`. What lies between its matmuls runs in float32."""

import torch
from torch import Tensor, nn

from onward_worker.kernels import ops
from onward_worker.layers.context import Context
from onward_worker.models.base import Model
from onward_worker.models.fallback.attention import on_pages, run
from onward_worker.models.fallback.config import FallbackConfig
from onward_worker.models.fallback.probe import probe
from onward_worker.models.fallback.replays import Replayer
from onward_worker.models.fallback.weights import build_empty, declare, foreign_code
from onward_worker.weights.params import WeightRegistry


class Fallback(Model):
    config_class = FallbackConfig
    replayable = False

    def __init__(self, config: FallbackConfig, weights: WeightRegistry, max_model_len: int) -> None:
        super().__init__(config, weights, max_model_len)
        self._gives_logits = False
        self._attention_layers: dict[object, Replayer] = {}
        with foreign_code(config.architecture):
            self._native = build_empty(config)
            declare(self._native, weights)
        weights.then(lambda: self._probe(max_model_len))

    def _probe(self, context: int) -> None:
        with foreign_code(self.config.architecture):
            sizes = (self.config.vocab_size, context, self.weights.device)
            heads, self._factors = probe(self._native, self.embed, *sizes)
        self.config = self.config.model_copy(update=heads._asdict())

    def load_head(self, weights: WeightRegistry) -> None:
        """Many models scale or cap their logits, so `forward` runs their own code to the end."""
        self._gives_logits, self.head = True, nn.Identity()

    @torch.no_grad()
    def embed(self, token_ids: Tensor) -> Tensor:
        rows: Tensor = self._native.get_input_embeddings()(token_ids[None].long())
        return rows[0]

    def forward(self, residual: Tensor, context: Context) -> Tensor:
        def select(hidden: Tensor) -> Tensor:
            if self.shows_hidden:
                return hidden
            return ops.rebuild_padding(hidden.contiguous(), context.packing)

        if len(residual) == 0:
            width = self.config.vocab_size if self._gives_logits else self.config.hidden_size
            return select(residual.new_empty(0, width))
        attend = on_pages(context, self._factors, self._attention_layers)
        step = (context.attention.positions.long(), attend)
        if not self._gives_logits:
            return select(run(self._native.base_model, *step, inputs_embeds=residual[None]))
        head = self._native.get_output_embeddings()
        with head.register_forward_pre_hook(lambda _, inputs: select(inputs[0][0])[None]):
            return run(self._native, *step, inputs_embeds=residual[None])
