"""The tensors of a GGUF file, with all that llama.cpp's converter did to them undone."""

import math
import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from onward_protocol.errors import OnwardError
from onward_protocol.hub.gguf.header import GgufTensor
from onward_protocol.hub.gguf.model import GgufModel
from onward_worker.kernels.quantized import GroupValues, QuantizedMatrix
from onward_worker.weights.checkpoint import Shape, StoredTensor
from onward_worker.weights.readers import gguf_blocks
from onward_worker.weights.readers.gguf_names import BY_MODEL_TYPE

_Matrix = Tensor | QuantizedMatrix
_Change = Callable[[_Matrix], _Matrix]

_LAYER = re.compile(r"blk\.(0|[1-9][0-9]{0,5})\.(.+)")
_IN_CONFIG = ("rope_freqs.weight", "rope_factors_long.weight", "rope_factors_short.weight")
_ROTATE_PAIRS = (
    "llama",
    "mixtral",
    "ministral3",
    "arcee",
    "granite",
    "granitemoe",
    "olmo",
    "smollm3",
)
"""In these, llama.cpp's RoPE turns neighbouring rows, where ours turns the two halves of a head."""
_NORMS_ADD_ONE = ("gemma", "gemma3_text", "qwen3_5_text")
_MAY_HAVE_ONE_ROW = ("token_types.weight", "cls.output.weight", "ffn_gate_inp_shexp.weight")
"""llama-quantize then writes the matrix as a vector."""
_ONE_FOR_EACH_HEAD = ("ssm_a", "ssm_dt", "ssm_alpha", "ssm_beta")
_BY_VALUE_HEAD = (*_ONE_FOR_EACH_HEAD, "attn_qkv", "attn_gate", "ssm_conv1d", "ssm_out")
_MAX_EXPERTS = 1024


class _Piece(NamedTuple):
    """Some rows of a tensor in the file. A vector is read as a column."""

    key: str
    """Its name within its layer, as if it were stored by itself."""
    tensor: GgufTensor
    rows: range
    expert: int = 0


def read_gguf(model: GgufModel) -> dict[str, StoredTensor]:
    return dict(_GgufReader(model).tensors())


class _GgufReader:
    def __init__(self, model: GgufModel) -> None:
        self._model, self._config, self._kind = model, model.config, model.config["model_type"]
        self._names = BY_MODEL_TYPE[self._kind]

    def tensors(self) -> Iterator[tuple[str, StoredTensor]]:
        stored, seen = self._model.tensors, set()
        readable = set(filter(gguf_blocks.is_readable, {own.type for own in stored.values()}))
        for name, tensor in stored.items():
            if tensor.type not in readable:
                raise self._refusal(name, f"onward cannot read its type, {tensor.type.name}")
            stem, _, ending = name.rpartition(".")
            # A scale goes with its matrix, and activations are not rounded.
            is_scale = ending in ("scale", "input_scale") and f"{stem}.weight" in stored
            for target, own in () if is_scale or name in _IN_CONFIG else self._convert(name):
                if target in seen:
                    raise self._refusal(name, "the file has it both fused and by itself")
                seen.add(target)
                yield target, own

    def _convert(self, name: str) -> Iterator[tuple[str, StoredTensor]]:
        key, prefix, table = name, "", self._names.outer
        if layer := _LAYER.fullmatch(name):
            key, prefix, table = layer[2], f"{self._names.layers}.{layer[1]}.", self._names.inner
            past_the_last = int(layer[1]) - self._config["num_hidden_layers"]
            if past_the_last >= self._config["num_nextn_predict_layers"]:
                raise self._refusal(name, "block_count leaves out its layer")
            if past_the_last >= 0 and "nextn.eh_proj.weight" not in table:
                return  # An MTP layer only drafts, and this family does without.
        for whole in self._by_expert(name, key):
            for piece in [whole] if key in table else self._unfused(name, whole):
                if piece.key not in table:
                    raise self._refusal(
                        name, f"onward's {self._model.architecture} has no such tensor"
                    )
                yield prefix + table[piece.key].format(piece.expert), self._stored(name, piece)

    def _by_expert(self, name: str, key: str) -> list[_Piece]:
        tensor = self._model.tensors[name]
        if len(tensor.shape) == 1 and key not in _MAY_HAVE_ONE_ROW:
            if gguf_blocks.stored_format(tensor.type):
                raise self._refusal(name, "a vector must not be quantized")
            tensor = tensor._replace(shape=(*tensor.shape, 1))
        count = self._config.get("num_local_experts", 1) if "_exps." in key else 1
        if math.prod(tensor.shape[:-2]) != count or count > _MAX_EXPERTS:
            raise self._refusal(name, f"it has shape {tensor.shape}, not that of {count} matrices")
        size = tensor.rows // count
        return [_Piece(key, tensor, range(e * size, (e + 1) * size), e) for e in range(count)]

    def _unfused(self, name: str, whole: _Piece) -> Iterator[_Piece]:
        """The converter may put matrices that have the same input end to end."""
        config, half = self._config, len(whole.rows) // 2
        stem, _, ending = whole.key.partition(".")
        queries = config["num_attention_heads"] * config["head_dim"]
        keys = config["num_key_value_heads"] * config["head_dim"]
        values = config.get("linear_num_value_heads", 0) * config.get("linear_value_head_dim", 0)
        sizes = {
            "attn_qkv": {"attn_q": queries, "attn_k": keys, "attn_v": keys},
            "attn_qkv_gate": {"attn_qkv": len(whole.rows) - values, "attn_gate": values},
            "ffn_gate_up_exps": {"ffn_gate_exps": half, "ffn_up_exps": half},
            "ssm_beta_alpha": {"ssm_beta": half, "ssm_alpha": half},
        }.get(stem, {stem: len(whole.rows)})
        if sum(sizes.values()) != len(rest := whole.rows) or min(sizes.values()) < 1:
            raise self._refusal(name, f"its {len(rest)} rows do not fit the model's sizes")
        for part, size in sizes.items():
            yield whole._replace(key=f"{part}.{ending}", rows=rest[:size])
            rest = rest[size:]

    def _stored(self, name: str, piece: _Piece) -> StoredTensor:
        rows, columns = len(piece.rows), piece.tensor.shape[-1]
        shape: Shape = (rows, columns)
        if piece.tensor.shape != self._model.tensors[name].shape:
            shape = (rows,)
        elif piece.key == "ssm_conv1d.weight":
            shape = (rows, 1, columns)
        changes = [*self._scaling(name, piece), *self._reordering(name, piece)]
        is_norm = piece.key.endswith("norm.weight") and piece.key != "ssm_norm.weight"
        if piece.key == "ssm_a":
            changes.append(lambda rates: _floats(rates).neg().log())
        elif is_norm and self._kind in _NORMS_ADD_ONE:
            changes.append(lambda gains: _floats(gains) - 1)
        load = partial(_load, piece, changes, shape)
        transposed = self._kind == "gpt2" and name.startswith("blk.") and len(shape) == 2
        stored_format = gguf_blocks.stored_format(piece.tensor.type)
        return StoredTensor(shape[::-1] if transposed else shape, load, stored_format, transposed)

    def _scaling(self, name: str, piece: _Piece) -> Iterator[_Change]:
        """NVFP4 has a factor for each matrix."""
        scales = self._model.tensors.get(f"{name.removesuffix('.weight')}.scale")
        if scales:
            if (scales.type.name, scales.shape) != ("F32", piece.tensor.shape[:-2] or (1,)):
                raise self._refusal(name, "its .scale must hold one F32 for each matrix")
            yield lambda own: _scaled(
                own, _floats(gguf_blocks.load_rows(scales, range(1)))[0, piece.expert]
            )

    def _reordering(self, name: str, piece: _Piece) -> Iterator[_Change]:
        config, stem, rows = self._config, piece.key.partition(".")[0], len(piece.rows)
        if self._kind in _ROTATE_PAIRS and stem in ("attn_q", "attn_k"):
            if rows % config["head_dim"] or config["head_dim"] % 2:
                raise self._refusal(name, f"its {rows} rows are not whole heads of pairs")
            yield partial(_swap_rows, rows, (-1, config["head_dim"] // 2, 2, 1))
        elif self._kind == "gpt_neox" and stem == "attn_qkv":  # Its own order is head by head.
            yield partial(_swap_rows, rows, (1, 3, config["num_attention_heads"], -1))
        elif self._kind == "qwen3_5_text" and stem in _BY_VALUE_HEAD:
            yield from self._value_head_order(stem)

    def _value_head_order(self, stem: str) -> Iterator[_Change]:
        """llama.cpp has the first value head of every key head, then the second, and so on."""
        config = self._config
        keys, values = config["linear_num_key_heads"], config["linear_num_value_heads"]
        if keys == values:
            return
        size = 1 if stem in _ONE_FOR_EACH_HEAD else config["linear_value_head_dim"]
        # A tensor of any other shape is refused before it is loaded.
        tiles = (1, values // max(keys, 1), keys, size)
        if stem == "ssm_out":
            yield partial(_swap_columns, tiles)
        else:
            yield partial(_swap_rows, values * size, tiles)

    def _refusal(self, name: str, cause: str) -> OnwardError:
        return OnwardError(f"cannot load {name!r:.80} of {self._model.tensors[name].path}: {cause}")


def _load(piece: _Piece, changes: list[_Change], shape: Shape) -> _Matrix:
    matrix = gguf_blocks.load_rows(piece.tensor, piece.rows)
    for change in changes:
        matrix = change(matrix)
    return matrix if len(shape) == 2 else _floats(matrix).view(shape)


def _floats(matrix: _Matrix) -> Tensor:
    return matrix.float() if isinstance(matrix, Tensor) else matrix.dequantize()


def _scaled(matrix: _Matrix, factor: Tensor) -> _Matrix:
    if isinstance(matrix, Tensor) or matrix.offsets or matrix.scale_factors:
        return _floats(matrix) * factor
    rows, columns = matrix.shape
    return replace(matrix, scale_factors=GroupValues(factor.repeat(rows, 1), columns))


def _swap_rows(count: int, tiles: Shape, matrix: _Matrix) -> _Matrix:
    """Views the last `count` rows as the four dimensions of `tiles`, and swaps the middle two."""
    order = torch.arange(matrix.shape[0])
    order[-count:] = order[-count:].view(tiles).transpose(1, 2).flatten().clone()
    return matrix[order] if isinstance(matrix, Tensor) else matrix.map_rows(lambda own: own[order])


def _swap_columns(tiles: Shape, matrix: _Matrix) -> _Matrix:
    """Likewise. Groups of columns are first divided so that each lies within a tile."""

    def swapped(tensor: Tensor) -> Tensor:
        return tensor.reshape(len(tensor), *tiles[1:3], -1).transpose(1, 2).flatten(1)

    if isinstance(matrix, Tensor):
        return swapped(matrix)
    groups = {
        field: own.regroup(math.gcd(own.size, tiles[-1]), matrix.shape[-1])
        for field, own in vars(matrix).items()
        if isinstance(own, GroupValues)
    }
    return replace(matrix, **groups).map_rows(swapped)  # type: ignore[arg-type]
