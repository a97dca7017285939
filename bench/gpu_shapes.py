"""The models and workloads of `gpu.py`. A model is only a config and a dummy tokenizer."""

from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path
from typing import Any, NamedTuple

from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import LlamaConfig, PreTrainedTokenizerFast


class ShapeName(StrEnum):
    LLAMA_8B = "llama-3.1-8b"
    TINY = "tiny"


class Load(NamedTuple):
    streams: int
    prompt_tokens: int
    new_tokens: int


def word(token: int) -> str:
    return f"w{token}"


@dataclass(frozen=True)
class Shape:
    config: dict[str, Any]
    single: Load
    prefill: Load
    batch: Load

    def save(self, folder: Path) -> Path:
        LlamaConfig(architectures=["LlamaForCausalLM"], **self.config).save_pretrained(folder)
        vocabulary = {word(token): token for token in range(self.config["vocab_size"])}
        words = Tokenizer(models.WordLevel(vocabulary, unk_token=word(0)))
        words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
        template = "{{ messages[0]['content'] }}"
        tokenizer = PreTrainedTokenizerFast(tokenizer_object=words, chat_template=template)
        tokenizer.save_pretrained(folder)
        return folder

    def decode_bytes(self) -> int:
        """Of the bfloat16 weights that one step reads."""
        head = self.config["vocab_size"] * self.config["hidden_size"]
        return 2 * (self.config["num_hidden_layers"] * sum(self._layer_weights()) + head)

    def prefill_operations(self) -> int:
        """Only those that onward performs: in the last layer, one token goes past attention."""
        tokens, layers = self.prefill.prompt_tokens, self.config["num_hidden_layers"]
        before, after = self._layer_weights()
        attention = tokens * self.config["hidden_size"]  # Two matmuls over half of the keys.
        return 2 * tokens * (layers * (before + attention) + (layers - 1) * after)

    def _layer_weights(self) -> tuple[int, int]:
        """Before attention, and after it."""
        config, width = self.config, self.config["hidden_size"]
        keys = width * config["num_key_value_heads"] // config["num_attention_heads"]
        return width * (width + 2 * keys), width * (width + 3 * config["intermediate_size"])


_LLAMA_8B = {
    "vocab_size": 128256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131072,
}
_TINY = {
    "vocab_size": 2048,
    "hidden_size": 256,
    "intermediate_size": 512,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 2048,
}

SHAPES = {
    ShapeName.LLAMA_8B: Shape(_LLAMA_8B, Load(1, 128, 256), Load(1, 8192, 1), Load(256, 128, 256)),
    ShapeName.TINY: Shape(_TINY, Load(1, 16, 32), Load(1, 512, 1), Load(8, 16, 32)),
}
