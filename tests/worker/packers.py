"""Writes random weights in the layouts of GPTQModel, AutoAWQ, llm-compressor and ModelOpt."""

import re
import shutil
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers.integrations.mxfp4 import FP4_VALUES

from onward_protocol.hub.model_files import ModelFiles
from onward_worker.models.registry import identify
from onward_worker.weights.checkpoint import TensorSlice
from onward_worker.weights.readers import open_checkpoint
from tests.checkpoints import rewrite_config, save_tiny
from tests.worker.agreement import expected_logits

DOWN = "model.layers.1.mlp.down_proj"


def pack(fields, bits, dtype=np.int32):
    """Each row as one stream of bits."""
    stream = (fields.numpy()[..., None] >> np.arange(bits) & 1).reshape(len(fields), -1)
    stream = np.pad(stream, [(0, 0), (0, -stream.shape[1] % np.iinfo(dtype).bits)])
    return torch.from_numpy(np.packbits(stream, 1, "little").copy().view(dtype))


class Integers(NamedTuple):
    bits: int
    codes: torch.Tensor
    zeros: torch.Tensor
    scales: torch.Tensor
    g_idx: torch.Tensor

    @classmethod
    def draw(cls, shape, bits=4, group=64, symmetric=False, shuffled=False):
        (rows, columns), middle = shape, 1 << bits - 1
        g_idx = torch.arange(columns) // (group if group > 0 else columns)
        if shuffled:  # Layers that read the same input have the same order.
            g_idx = g_idx[torch.randperm(columns, generator=torch.Generator().manual_seed(0))]
        grid = (rows, int(g_idx.max()) + 1)
        zeros = torch.full(grid, middle) if symmetric else torch.randint(2 * middle, grid)
        scales = ((1 + torch.rand(grid)) / 16 / middle).half()
        return cls(bits, torch.randint(2 * middle, shape), zeros, scales, g_idx.int())

    @property
    def weight(self):
        return (self.codes - self.zeros[:, self.g_idx]) * self.scales.float()[:, self.g_idx]

    def as_gptq(self, version=1):
        zeros = pack(self.zeros.T, self.bits)
        if version == 1 and self.bits == 3:
            zeros = pack(self.zeros.T - 1, 3)
        elif version == 1:
            zeros -= pack(torch.ones_like(self.zeros.T), self.bits)
        codes = pack(self.codes, self.bits).T
        return {"qweight": codes, "qzeros": zeros, "scales": self.scales.T, "g_idx": self.g_idx}

    def as_awq(self):
        codes, zeros = (
            pack(fields.T.unflatten(1, (-1, 4, 2)).mT.flatten(1), 4)
            for fields in (self.codes, self.zeros)
        )
        return {"qweight": codes, "qzeros": zeros, "scales": self.scales.T}

    def as_compressed(self):
        tensors = {"weight_packed": pack(self.codes, self.bits), "weight_scale": self.scales}
        if (self.zeros != 1 << self.bits - 1).any():
            tensors["weight_zero_point"] = pack(self.zeros.T, self.bits).T
        if (self.g_idx.diff() < 0).any():
            tensors["weight_g_idx"] = self.g_idx
        return tensors | {"weight_shape": torch.tensor(self.codes.shape)}

    def as_int8(self):
        codes, zeros = ((x - (1 << self.bits - 1)).char() for x in (self.codes, self.zeros))
        return {"weight": codes, "weight_scale": self.scales, "weight_zero_point": zeros}


def integers(layout, shape, **options):
    drawn = Integers.draw(shape, **options)
    return layout(drawn), drawn.weight


def fp4(shape, group, codes="weight_packed", overall=None, smoothed=False):
    fields, grid = torch.randint(16, shape), (shape[0], shape[1] // group)
    tensors = {codes: pack(fields, 4, np.uint8)}
    if overall:
        scales = tensors["weight_scale"] = (50 + 100 * torch.rand(grid)).to(torch.float8_e4m3fn)
        tensors[overall] = torch.tensor(1 / 3000 if overall.endswith("_2") else [3000.0])
        scales = scales.float() / 3000
    else:
        tensors["weight_scale"] = torch.randint(121, 124, grid, dtype=torch.uint8)
        scales = 2 ** (tensors["weight_scale"] - 127.0)
    weight = torch.tensor(FP4_VALUES)[fields] * scales.repeat_interleave(group, 1)
    if smoothed:
        tensors["pre_quant_scale"] = 0.5 + torch.rand(shape[1])
    return tensors, weight * tensors.get("pre_quant_scale", 1)


def fp8(shape):
    codes, scales = (50 * torch.randn(shape)).to(torch.float8_e4m3fn), torch.rand(shape[0]) / 300
    tensors = {"weight": codes, "weight_scale": scales, "input_scale": torch.tensor(3.0)}
    return tensors, codes.float() * scales[:, None]


def mxfp8(shape):
    codes = (50 * torch.randn(shape)).to(torch.float8_e4m3fn)
    powers = torch.randint(116, 119, (shape[0], shape[1] // 32), dtype=torch.uint8)
    scales = (2 ** (powers - 127.0)).repeat_interleave(32, 1)
    return {"weight": codes, "weight_scale": powers}, codes.float() * scales


def gptq(bits=4, group=64, symmetric=False, shuffled=False, version=1):
    config = {"quant_method": "gptq", "bits": bits, "group_size": group, "sym": symmetric}
    config |= {"desc_act": shuffled, "checkpoint_format": "gptq" if version == 1 else "gptq_v2"}
    options = {"bits": bits, "group": group, "symmetric": symmetric, "shuffled": shuffled}
    return config, partial(integers, partial(Integers.as_gptq, version=version), **options)


def compressed(bits=4, group=64, symmetric=False, shuffled=False, layout=Integers.as_compressed):
    weights = {"num_bits": bits, "group_size": group, "symmetric": symmetric}
    weights |= {"strategy": "group" if group > 0 else "channel", "actorder": shuffled and "group"}
    options = {"bits": bits, "group": group, "symmetric": symmetric, "shuffled": shuffled}
    return in_groups(weights), partial(integers, layout, **options)


def in_groups(*weights):
    groups = {f"group_{index}": {"weights": own} for index, own in enumerate(weights)}
    fields = {"quant_method": "compressed-tensors", "format": "mixed-precision"}
    return fields | {"config_groups": groups}


def mixed(config, usual, other):
    """The MLP's gates, which are joined to their up projections, are written the `other` way."""
    return config, usual[1], {"gate_proj": other[1]}


def auto_round(packing, scheme):
    fields = {"quant_method": "auto-round", "bits": 4, "group_size": 64, "sym": False}
    return fields | {"packing_format": packing}, scheme[1]


def modelopt(algorithm, write):
    return {"quant_method": "modelopt", "quant_algo": algorithm}, write


_FP4 = {"type": "float", "num_bits": 4}
_NVFP4 = partial(fp4, group=16, codes="weight", overall="weight_scale_2")
_AWQ = (
    {"quant_method": "awq", "bits": 4, "group_size": 64, "version": "GEMM"},
    partial(integers, Integers.as_awq),
)
SCHEMES = {
    **{f"GPTQ, {bits} bits": gptq(bits) for bits in (2, 3, 4, 8)},
    "GPTQ, symmetric": gptq(symmetric=True, group=32),
    "GPTQ, version 2": gptq(version=2),
    "GPTQ, rows": gptq(group=-1, shuffled=True),
    "GPTQ, act-order": gptq(shuffled=True),
    "GPTQ, dynamic": mixed(
        gptq()[0] | {"dynamic": {"+:.*gate_proj": {"bits": 8, "group_size": 48}}},
        *(gptq(), gptq(8, 48)),
    ),
    "AWQ": _AWQ,
    "AutoRound": auto_round("auto_round", gptq(version=2)),
    "AutoRound, as GPTQ": auto_round("auto_round:auto_gptq", gptq()),
    "AutoRound, as AWQ": auto_round("auto_round:auto_awq", _AWQ),
    "AutoRound, MXFP8": auto_round("auto_round:llm_compressor", (None, mxfp8)),
    "W4A16": compressed(symmetric=True),
    **{f"W{bits}A16, asymmetric": compressed(bits) for bits in (3, 4, 8)},
    "W4A16, act-order": compressed(shuffled=True),
    "W8A8": compressed(8, -1, symmetric=True, layout=Integers.as_int8),
    "W4A8, asymmetric": compressed(layout=Integers.as_int8),
    "NVFP4": (in_groups(_FP4), partial(fp4, group=16, overall="weight_global_scale")),
    "MXFP4": (in_groups(_FP4), partial(fp4, group=32)),
    "mixed groups": mixed(
        in_groups({"num_bits": 4, "group_size": 64, "symmetric": False}, _FP4),
        *(compressed(), (None, partial(fp4, group=32))),
    ),
    "ModelOpt, FP8": modelopt("FP8_PER_CHANNEL_PER_TOKEN", fp8),
    "ModelOpt, no quant_method": ({"quant_algo": "FP8", "producer": {"name": "modelopt"}}, fp8),
    "ModelOpt, NVFP4": modelopt("NVFP4", _NVFP4),
    "ModelOpt, smoothed": modelopt("NVFP4_AWQ", partial(_NVFP4, smoothed=True)),
}


def write_quantized(folder, scheme, family="LlamaForCausalLM", **options):
    """Returns the quantized weights as floats. The folder "plain" has the model with those."""
    config, usual, *others = SCHEMES[scheme]
    save_tiny(folder, getattr(transformers, family), vocab_size=300, dtype=torch.float32, **options)
    plain = shutil.copytree(folder, folder / "plain")
    tensors, stored, weights = load_file(folder / "model.safetensors"), {}, {}

    def quantize(module, shape):
        write = (others[0] if others else {}).get(module.rpartition(".")[2], usual)
        packed, weights[f"{module}.weight"] = write(tuple(shape))
        stored.update({f"{module}.{key}": own.contiguous().clone() for key, own in packed.items()})
        return weights[f"{module}.weight"]

    for name, tensor in tensors.items():
        module = name.removesuffix(".weight")
        if tensor.ndim == 3:  # GraniteMoE's stacks.
            kinds = ["gate", "up"] if "input_linear" in name else ["down"]
            for expert, matrices in enumerate(tensor):
                for kind, matrix in zip(kinds, matrices.chunk(len(kinds)), strict=True):
                    own = f"{module.rpartition('.')[0]}.experts.{expert}.{kind}_proj"
                    matrix[:] = quantize(own, matrix.shape)
        elif mixtral := re.fullmatch(r"(.*\.)w([123])", module):
            kind = ["gate", "down", "up"][int(mixtral[2]) - 1]
            tensor[:] = quantize(f"{mixtral[1]}{kind}_proj", tensor.shape)
        elif name.startswith("transformer.") and ".c_" in name and tensor.ndim == 2:  # Conv1D.
            tensor[:] = quantize(module, tensor.T.shape).T
        elif (name.endswith("_proj.weight") and "0.self_attn.k_proj" not in name) or (
            name == "lm_head.weight" and scheme == "GPTQ, version 2"
        ):
            tensor[:] = quantize(module, tensor.shape)
        else:
            stored[name] = tensor
    for path, content in ((plain, tensors), (folder, stored)):
        save_file(content, path / "new")
        (path / "new").replace(path / "model.safetensors")
    rewrite_config(folder, quantization_config=config)
    return weights


def save_quantized(folder, *arguments, **options):
    """Returns the logits that transformers gets from the same weights as floats."""
    write_quantized(folder, *arguments, **options)
    return expected_logits(folder / "plain")


def open_folder(folder):
    files = ModelFiles(str(folder))
    return open_checkpoint(files, torch.device("cpu"), identify(files)[1].quantization_config)


def whole(checkpoint, name):
    return TensorSlice.of(name, *checkpoint.shapes[name])


def read_matrix(folder):
    checkpoint = open_folder(folder)
    return checkpoint.read_quantized(whole(checkpoint, f"{DOWN}.weight"))
