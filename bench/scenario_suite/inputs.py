"""What is timed, and the texts, pictures and models that it is made of."""

import base64
import random
import shutil
from dataclasses import dataclass, field
from functools import cache
from io import BytesIO
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from tokenizers import Tokenizer
from workloads import read_paragraphs

from onward_protocol.hub.model_files import ModelFiles

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
STARCODER = "random-starcoder"
"""Of GPT-2's size, in an architecture that has no family."""
RANDOM = "random-llama"
"""Two narrow layers, so that the rest shows, with 150,000 tokens and a context of 32,768."""

Chat = list[dict[str, Any]]


@dataclass(frozen=True)
class Load:
    prompts: list[Any]
    """Each is a text, token ids or a chat."""
    fields: dict[str, Any] = field(default_factory=dict)
    concurrency: int = 256
    task: str = "generate"
    """Or logits, or embed."""
    earlier: "Load | None" = None
    """Runs first, and is not timed."""


def is_chat(prompt: Any) -> bool:
    return isinstance(prompt[0], dict)


class Inputs:
    """Real prose from random places, so that no cache has seen it."""

    def __init__(self, seed: str) -> None:
        self._random = random.Random(seed)

    def token_ids(self, count: int) -> list[int]:
        ids = _corpus()[1]
        start = self._random.randrange(len(ids) - count)
        return ids[start : start + count]

    def text(self, tokens: int) -> str:
        return _corpus()[0].decode(self.token_ids(tokens))

    def texts(self, count: int, tokens: int) -> list[str]:
        """Of that many tokens on average."""
        lengths = [self._random.randint(tokens // 2, tokens * 3 // 2) for _ in range(count)]
        return [self.text(length) for length in lengths]

    def chat(self, messages: int, tokens: int) -> Chat:
        roles = ("user", "assistant")
        return [{"role": roles[i % 2], "content": self.text(tokens)} for i in range(messages)]

    def pictures(self, count: int) -> Chat:
        """A question about blurred noise, of one tile each."""
        parts: Chat = []
        for _ in range(count):
            noise = np.frombuffer(self._random.randbytes(48 * 64 * 3), np.uint8).reshape(48, 64, 3)
            Image.fromarray(noise).resize((1024, 768)).save(file := BytesIO(), "JPEG")
            url = f"data:image/jpeg;base64,{base64.b64encode(file.getvalue()).decode()}"
            parts.append({"type": "image_url", "image_url": {"url": url, "detail": "low"}})
        return [{"role": "user", "content": [*parts, {"type": "text", "text": "What is this?"}]}]


@cache
def _corpus() -> tuple[Tokenizer, list[int]]:
    tokenizer = Tokenizer.from_file(str(ModelFiles(SMOL).require("tokenizer.json")))
    return tokenizer, tokenizer.encode("\n\n".join(read_paragraphs())).ids


def model_files(name: str, folder: Path) -> ModelFiles:
    if not (save := {RANDOM: _save_random, STARCODER: _save_starcoder}.get(name)):
        return ModelFiles(name)
    if not (folder / name / "tokenizer.json").exists():
        save(folder / name)
        for file in ("tokenizer_config.json", "tokenizer.json"):
            shutil.copy(ModelFiles(SMOL).require(file), folder / name)
    return ModelFiles(str(folder / name))


def _save_starcoder(folder: Path) -> None:
    import torch
    import transformers

    torch.manual_seed(0)
    sizes = {"hidden_size": 768, "intermediate_size": 3072, "vocab_size": 49152}
    sizes |= {"num_hidden_layers": 12, "num_attention_heads": 12, "num_key_value_heads": 12}
    config = transformers.AutoConfig.for_model(
        "starcoder2", bos_token_id=1, eos_token_id=2, **sizes
    )
    transformers.Starcoder2ForCausalLM(config).to(torch.bfloat16).save_pretrained(folder)


def _save_random(folder: Path) -> None:
    import torch
    import transformers

    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(
        "llama",
        vocab_size=150_016,
        max_position_embeddings=32_768,
        num_hidden_layers=2,
        hidden_size=256,
        intermediate_size=768,
        num_attention_heads=4,
        num_key_value_heads=2,
    )
    model = transformers.LlamaForCausalLM(config)
    model.model.norm.weight.data *= 12  # A few tokens are likely, as in a trained model.
    model.to(torch.bfloat16).save_pretrained(folder)
