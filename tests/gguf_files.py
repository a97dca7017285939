"""GGUF files for tests, made with the `gguf` package's writer, quantizer and tables of names."""

import functools
import json
import re
from pathlib import Path

import gguf
import numpy as np
from gguf import GGMLQuantizationType, TokenType
from safetensors.numpy import load_file
from tokenizers.pre_tokenizers import ByteLevel

from onward_protocol.hub.model_files import ModelFiles
from tests.checkpoints import SMOL_135M

_ARCHITECTURES = {name: kind for kind, name in gguf.MODEL_ARCH_NAMES.items()}
_PAIRED = ("llama", "mistral3", "arcee", "granite", "granitemoe", "olmo", "smollm3")
_KEYS = {
    "block_count": ("num_hidden_layers", "n_layer"),
    "context_length": ("max_position_embeddings", "n_positions"),
    "embedding_length": ("hidden_size", "n_embd"),
    "feed_forward_length": ("intermediate_size",),
    "attention.head_count": ("num_attention_heads", "n_head"),
    "attention.head_count_kv": ("num_key_value_heads",),
    "attention.key_length": ("head_dim",),
    "attention.layer_norm_rms_epsilon": ("rms_norm_eps",),
    "attention.layer_norm_epsilon": ("layer_norm_eps", "layer_norm_epsilon", "norm_epsilon"),
    "expert_count": ("num_local_experts", "num_experts", "n_routed_experts"),
    "expert_used_count": ("num_experts_per_tok",),
    "expert_feed_forward_length": ("moe_intermediate_size",),
}


def vocabulary(tokens, model="gpt2", controls=(), **keys):
    types = [TokenType.CONTROL if text in controls else TokenType.NORMAL for text in tokens]
    keys = {"model": model, "tokens": list(tokens), "token_type": list(map(int, types))} | keys
    return {f"tokenizer.ggml.{key}": value for key, value in keys.items()}


BYTES = vocabulary([*sorted(ByteLevel.alphabet()), "ab"], merges=["a b"], pre="gpt-2")


@functools.cache
def smol_vocabulary():
    files = ModelFiles(SMOL_135M)
    definition, config = (
        json.loads(files.require(f"tokenizer{name}.json").read_text()) for name in ("", "_config")
    )
    ids, controls = definition["model"]["vocab"], {t["content"] for t in definition["added_tokens"]}
    keys = {"merges": definition["model"]["merges"], "bos_token_id": 1, "eos_token_id": 2}
    template = {"tokenizer.chat_template": config["chat_template"]}
    return vocabulary(sorted(ids, key=ids.get), "gpt2", controls, pre="smollm", **keys) | template


def write(path, architecture, metadata, tensors, **options):
    """A tensor is an array, or its bytes and their type."""
    writer = gguf.GGUFWriter(path, architecture, **options)
    for key, value in metadata.items():
        writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, tensor in tensors.items():
        data, kind = tensor if isinstance(tensor, tuple) else (tensor, None)
        writer.add_tensor(name, np.ascontiguousarray(data), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return str(writer.format_shard_names(Path(path))[0])


def write_stub(path, metadata=None, tensors=None, architecture="llama", **options):
    """Enough for the server, which reads no weights. None leaves a key out."""
    sizes = {"block_count": 1, "context_length": 64, "embedding_length": 32}
    sizes |= {"feed_forward_length": 32, "attention.head_count": 2}
    sizes |= {"attention.layer_norm_rms_epsilon": 1e-5}
    metadata = {f"{architecture}.{k}": v for k, v in sizes.items()} | BYTES | (metadata or {})
    rows = len(metadata["tokenizer.ggml.tokens"])
    usual = {"token_embd.weight": np.ones((rows, 32), np.float16)}
    usual["output_norm.weight"] = np.ones(32, np.float32)
    metadata = {key: value for key, value in metadata.items() if value is not None}
    return write(path, architecture, metadata, usual | (tensors or {}), **options)


def convert(folder, architecture, keys=None, tokenizer=BYTES):
    """The metadata and tensors of a float32 checkpoint, arranged as llama.cpp has them."""
    config = json.loads(Path(folder, "config.json").read_text())
    own = {key: config[name] for key, names in _KEYS.items() for name in names if config.get(name)}
    own |= keys or {}
    names = gguf.get_tensor_name_map(_ARCHITECTURES[architecture], own["block_count"])
    tensors, stacks = {}, {}
    for name, tensor in load_file(Path(folder, "model.safetensors")).items():
        name = name.replace("dt_bias", "dt_proj.bias").replace("correction_bias", "correction.bias")
        if expert := re.search(r"experts\.(\d+)\.", name):
            stacks.setdefault(name.replace(expert[0], "experts."), {})[int(expert[1])] = tensor
        elif name.endswith("input_linear.weight"):
            for kind, half in zip(("gate", "up"), np.split(tensor, 2, axis=1), strict=True):
                tensors[f"blk.{name.split('.')[2]}.ffn_{kind}_exps.weight"] = half
        elif not name.startswith("pooler."):
            name = name.removeprefix("roberta.")
            name = names.get_name(name, (".weight", ".bias"))
            tensors[name] = _arrange(architecture, name, tensor, config)
    for name, stack in stacks.items():
        name = re.sub(r"model\.(.+)block_sparse_moe", r"\1feed_forward", name)
        tensors[names.get_name(name, (".weight",))] = np.stack([stack[e] for e in sorted(stack)])
    return {f"{architecture}.{key}": value for key, value in own.items()} | tokenizer, tensors


def quantized(tensors, kind):
    """Every matrix whose rows are whole blocks, but for routers."""
    kind = GGMLQuantizationType[kind]
    return {
        name: (gguf.quantize(own, kind), kind)
        if own.ndim > 1 and own.shape[-1] % 32 == 0 and "gate_inp" not in name
        else own
        for name, own in tensors.items()
    }


def dequantized(tensors):
    return {
        n: gguf.dequantize(*own) if isinstance(own, tuple) else own for n, own in tensors.items()
    }


def _arrange(architecture, name, tensor, config):
    stem = name.split(".")[2 if name.startswith("blk.") else 0]
    if architecture in _PAIRED and stem in ("attn_q", "attn_k"):
        heads = config["num_attention_heads" if stem == "attn_q" else "num_key_value_heads"]
        halves = np.arange(len(tensor)).reshape(heads, 2, -1)
        return tensor[np.stack([halves[:, 0], halves[:, 1]], axis=-1).ravel()]
    if architecture == "gpt2" and name.startswith("blk."):
        return tensor.T
    if architecture == "gptneox" and stem == "attn_qkv":
        by_head = tensor.reshape(config["num_attention_heads"], 3, -1)
        return by_head.swapaxes(0, 1).reshape(tensor.shape)
    if architecture in ("gemma", "gemma3", "qwen35") and re.search("(?<!ssm)_norm", stem):
        return tensor + 1
    if architecture != "qwen35" or not re.match("ssm_(?!norm)|attn_qkv|attn_gate", stem):
        return tensor
    heads, keys = config["linear_num_value_heads"], config["linear_num_key_heads"]
    order = sorted(range(heads), key=lambda head: head % (heads // keys))
    size = 1 if len(tensor) == heads else config["linear_value_head_dim"]
    values = np.arange(heads * size).reshape(heads, size)[order].ravel()
    if stem == "ssm_out":
        return tensor[:, values]
    others = len(tensor) - len(values)
    tensor = tensor[np.concatenate([np.arange(others), others + values])].squeeze()
    return -np.exp(tensor) if stem == "ssm_a" else tensor
