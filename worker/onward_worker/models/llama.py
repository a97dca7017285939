"""The Llama architecture."""

from torch import Tensor, nn

from onward_worker.kernels import ops
from onward_worker.kernels.operands import AttentionMetadata, Packing
from onward_worker.layers.checkpoint import Checkpoint
from onward_worker.layers.dense import Embedding, Linear, RMSNorm
from onward_worker.layers.rotary import rotation_table
from onward_worker.models.config import DecoderConfig


class LlamaConfig(DecoderConfig):
    attention_bias: bool = False
    mlp_bias: bool = False


class LlamaLayer(nn.Module):
    def __init__(self, config: LlamaConfig, checkpoint: Checkpoint, name: str) -> None:
        super().__init__()
        width, eps = config.hidden_size, config.rms_norm_eps
        self.attention_norm = RMSNorm(checkpoint, f"{name}.input_layernorm", width, eps)
        self.mlp_norm = RMSNorm(checkpoint, f"{name}.post_attention_layernorm", width, eps)

        part, bias = f"{name}.self_attn", config.attention_bias
        queries = config.num_attention_heads * config.head_size
        keys = config.kv_heads * config.head_size
        qkv = {f"{part}.q_proj": queries, f"{part}.k_proj": keys, f"{part}.v_proj": keys}
        self.qkv = Linear(checkpoint, width, qkv, "attention", bias)
        self.out = Linear(checkpoint, queries, {f"{part}.o_proj": width}, "attention", bias)

        part, bias, inner = f"{name}.mlp", config.mlp_bias, config.intermediate_size
        gate_up = {f"{part}.gate_proj": inner, f"{part}.up_proj": inner}
        self.gate_up = Linear(checkpoint, width, gate_up, "gated", bias)
        self.down = Linear(checkpoint, inner, {f"{part}.down_proj": width}, "down", bias)


class Llama(nn.Module):
    def __init__(self, config: LlamaConfig, checkpoint: Checkpoint, max_model_len: int) -> None:
        super().__init__()
        width, vocab_size = config.hidden_size, config.vocab_size
        self.embedding = Embedding(checkpoint, "model.embed_tokens", vocab_size, width)
        self.layers = [
            LlamaLayer(config, checkpoint, f"model.layers.{index}")
            for index in range(config.num_hidden_layers)
        ]
        self.norm = RMSNorm(checkpoint, "model.norm", width, config.rms_norm_eps)
        tied = config.tie_word_embeddings and "lm_head.weight" not in checkpoint
        head = "model.embed_tokens" if tied else "lm_head"
        self.head = Linear(checkpoint, width, {head: vocab_size}, "vocabulary")
        table = rotation_table(config.rope_parameters, config.head_size, max_model_len)
        self.cos_sin, self.window = table.to(checkpoint.device), config.window

    def forward(
        self, token_ids: Tensor, caches: list[Tensor], metadata: AttentionMetadata, packing: Packing
    ) -> Tensor:
        """The logits of the rows that `packing` selects."""
        residual, update = self.embedding(token_ids), None
        for layer, cache in zip(self.layers, caches, strict=True):
            qkv = layer.qkv(layer.attention_norm(update, residual))
            query = ops.rotate_and_cache(qkv, self.cos_sin, cache, metadata)
            attended = ops.attention(query, cache, metadata, self.window)
            if layer is self.layers[-1]:
                # Every key and value is cached by now, so only rows that need logits go on.
                attended = ops.rebuild_padding(attended, packing)
                residual = ops.rebuild_padding(residual, packing)
            update = layer.down(layer.gate_up(layer.mlp_norm(layer.out(attended), residual)))
        logits: Tensor = self.head(self.norm(update, residual))
        return logits
