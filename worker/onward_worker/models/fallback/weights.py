"""Builds transformers' model without weights, and then fills it one tensor at a time."""

import copy
import functools
import re
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from transformers import core_model_loading as loading
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.pytorch_utils import Conv1D

from onward_protocol.errors import OnwardError
from onward_worker.kernels import ops
from onward_worker.models.fallback.attention import IMPLEMENTATION
from onward_worker.models.fallback.config import FallbackConfig
from onward_worker.models.fallback.matrices import Matrix
from onward_worker.weights.checkpoint import Checkpoint, check_shape
from onward_worker.weights.formats import Kind

_BEFORE_LAST_NORM = re.compile(r"\.\d+\.|emb")
"""In the paths of the layers' norms, and of an embedding's."""


def build_empty(config: FallbackConfig) -> Any:
    """Parameters take no memory. Buffers, such as a rotation's frequencies, are real."""

    def hollow(module: nn.Module, name: str, parameter: nn.Parameter) -> Any:
        return None if parameter.is_meta else nn.Parameter(parameter.to("meta"), False)

    kind, native = getattr(transformers, config.architecture), copy.deepcopy(config.native)
    native._attn_implementation, native._experts_implementation = IMPLEMENTATION, "eager"
    with register_module_parameter_registration_hook(hollow):
        model = kind(native).eval()
    for name, module in model.named_modules():
        if isinstance(module, nn.Conv1d | nn.RNNBase):
            raise OnwardError(f"{name} is a convolution or recurrent layer")
    return model


def fill(model: Any, checkpoint: Checkpoint) -> None:
    for module in model.modules():
        for name, buffer in module.named_buffers(recurse=False):
            setattr(module, name, buffer.to(checkpoint.device))
    wanted = model.state_dict(keep_vars=True)
    jobs = _conversions(model, checkpoint, wanted)
    missing = {name: empty for name, empty in wanted.items() if name not in jobs}
    table = model.get_input_embeddings()
    embedding = next(f"{path}.weight" for path, module in model.named_modules() if module is table)
    # A head is packed by the gains of the last norm, so vectors come first.
    for first, job in sorted(jobs.items(), key=lambda entry: wanted[entry[0]].ndim > 1):
        for name, found in job.convert(first, model=model, config=model.config).items():
            tensor = found[0] if isinstance(found, list) else found
            check_shape(name, tensor.shape, wanted[name].shape)
            aliases = {name, *(tied for tied in missing if wanted[tied] is wanted[name])}
            # A tied head shares what is packed for the embedding, so the order changes the bits.
            for alias in sorted(aliases, key=lambda alias: (alias != embedding, alias)):
                _place(model, alias, tensor, checkpoint, name)
                missing.pop(alias, None)
    for name, empty in missing.items():  # Random weights, or else an error that names it.
        _place(model, name, checkpoint.read(name, *empty.shape), checkpoint, name)


def _conversions(model: Any, checkpoint: Checkpoint, wanted: dict[str, Tensor]) -> dict[str, Any]:
    """Jobs that read stored tensors, and rename and join them as `from_pretrained` does."""
    rules: list[Any] = get_model_conversion_mapping(model)
    renamings = [rule for rule in rules if isinstance(rule, loading.WeightRenaming)]
    converters = [rule for rule in rules if isinstance(rule, loading.WeightConverter)]
    by_pattern = {pattern: rule for rule in converters for pattern in rule.source_patterns}
    jobs: dict[str, Any] = {}
    for stored in sorted(checkpoint.shapes, key=loading.dot_natural_key):
        prefix = model.base_model_prefix
        name, pattern = loading.rename_source_key(stored, renamings, converters, prefix, wanted)
        if name not in wanted:
            name, pattern = loading.rename_source_key(stored, [], [], prefix, wanted)
        if name in wanted:
            if name not in jobs:
                rule = by_pattern[pattern] if pattern else loading.WeightRenaming(stored, name)
                jobs[name] = copy.deepcopy(rule)
            read = functools.partial(checkpoint.read, stored, *checkpoint.shapes[stored])
            jobs[name].add_tensor(name, stored, pattern or stored, read)
    return jobs


def _place(model: Any, name: str, tensor: Tensor, checkpoint: Checkpoint, stored: str) -> None:
    path, _, attribute = name.rpartition(".")
    module = model.get_submodule(path)
    value: nn.Parameter | None = None
    if tensor.ndim == 2 and attribute == "weight":
        if path.endswith(("gate", "router")):  # Rounding these would change the choice of experts.
            weight = ops.pack_weight(tensor.clone(), None, False, torch.float32)
            value = Matrix.of(weight, tensor, name)
        elif isinstance(module, nn.Linear | Conv1D) or module is model.get_input_embeddings():
            matrix = tensor.T if isinstance(module, Conv1D) else tensor
            kind = _kind(model, module, name)
            sizes = _input_sizes(model, kind, matrix.shape[1])
            value = _pack(matrix, checkpoint, kind, stored, sizes)
    elif tensor.ndim == 3 and "Experts" in type(module).__name__:
        kind = _kind(model, module, name)
        experts = [_pack(one, checkpoint, kind, f"{stored}.{i}") for i, one in enumerate(tensor)]
        value = Matrix.of(experts, tensor, name)
    if value is None:
        value = nn.Parameter(tensor.to(torch.float32, copy=True), False)
    setattr(module, attribute, value)


def _pack(
    matrix: Tensor,
    checkpoint: Checkpoint,
    kind: Kind,
    stored: str,
    input_sizes: Tensor | None = None,
) -> Matrix:
    bits = getattr(checkpoint.bits, kind)
    if (key := (stored, bits)) not in checkpoint.packed:
        own = matrix if bits else matrix.clone(memory_format=torch.contiguous_format)
        checkpoint.packed[key] = ops.pack_weight(
            own, None, False, checkpoint.dtype, bits, input_sizes=input_sizes
        )
    return Matrix.of(checkpoint.packed[key], matrix, stored)


def _input_sizes(model: Any, kind: Kind, width: int) -> Tensor | None:
    """As the families give them: even for an embedding, and the last norm's for a head.

    Wrong sizes cost far more than none, so a head gets them only if its norm is beyond doubt.
    """
    if kind != "vocabulary":
        return torch.ones(width) if kind == "embedding" else None
    norms = [
        module
        for path, module in model.named_modules()
        if "Norm" in type(module).__name__ and not _BEFORE_LAST_NORM.search(path)
    ]
    if len(norms) != 1:
        return None
    if (gains := getattr(norms[0], "weight", None)) is None:
        return torch.ones(width)
    if not gains.is_cpu or gains.shape != (width,):
        return None
    signs = torch.tensor([[1.0, -1.0], [-1.0, 1.0]]).repeat(1, width)[:, :width]
    sizes: Tensor = norms[0](signs).norm(dim=0)  # Some norms add 1 to their gains.
    return sizes


def _kind(model: Any, module: nn.Module, name: str) -> Kind:
    if module is model.get_input_embeddings():
        return "embedding"
    if module is model.get_output_embeddings():
        return "vocabulary"
    if "attn" in name or "attention" in name:
        return "attention"
    return "gated" if "gate" in name or "up_proj" in name else "down"
