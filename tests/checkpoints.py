"""Models for tests: real ones by name, and tiny random ones in the real file format."""

import json
import os
import shutil
from pathlib import Path

import torch
from transformers import LlamaForCausalLM

from onward_protocol.hub.model_files import ModelFiles

SMOL_135M = "HuggingFaceTB/SmolLM2-135M-Instruct"
SMOL_360M = "HuggingFaceTB/SmolLM2-360M-Instruct"

_WITHOUT_TOKENIZER = 300
"""A vocabulary for tests that need no text. Indexing the tokens is most of a tiny model's load."""

TINY_LLAMA = {
    "vocab_size": 49152,
    "hidden_size": 64,
    "intermediate_size": 160,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 1024,
    "initializer_range": 0.1,
    "bos_token_id": 1,
    "eos_token_id": 2,
}


def save_tiny_llama(folder, **options):
    return save_tiny(folder, LlamaForCausalLM, **options)


def save_tiny(folder, kind, *, dtype=torch.bfloat16, max_shard_size="1GB", **config_overrides):
    """Saves a random model with SmolLM2's tokenizer, and returns the folder's name."""
    torch.manual_seed(0)
    model = kind(kind.config_class(**TINY_LLAMA | config_overrides))
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.ndim == 1:
                parameter += 0.1 * torch.randn_like(parameter)
    model.to(dtype).save_pretrained(folder, max_shard_size=max_shard_size)
    if config_overrides.get("vocab_size") != _WITHOUT_TOKENIZER:
        for name in ("tokenizer.json", "tokenizer_config.json"):
            shutil.copy(ModelFiles(SMOL_135M).require(name), folder)
    return str(folder)


def rewrite_config(folder, without=(), **changes):
    path = Path(folder, "config.json")
    fields = json.loads(path.read_text()) | changes
    path.write_text(json.dumps({key: fields[key] for key in fields if key not in without}))


def flip_one_bit(path):
    """In place, in the last number, and with the modification time put back."""
    before = Path(path).stat()
    with Path(path).open("r+b") as file:
        file.seek(-2, os.SEEK_END)
        [byte] = file.read(1)
        file.seek(-2, os.SEEK_END)
        file.write(bytes([byte ^ 1]))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
