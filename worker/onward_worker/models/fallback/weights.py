"""Builds transformers' model without weights, and declares those that it needs."""

import contextlib
import copy
import functools
import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from transformers import core_model_loading as loading
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.pytorch_utils import Conv1D

from onward_protocol.errors import OnwardError
from onward_worker.models.fallback.attention import IMPLEMENTATION
from onward_worker.models.fallback.config import FallbackConfig
from onward_worker.models.fallback.matrices import Matrix
from onward_worker.weights.checkpoint import TensorSlice
from onward_worker.weights.formats import Role
from onward_worker.weights.params import (
    MatrixListParam,
    MatrixParam,
    Param,
    TensorParam,
    WeightRegistry,
)

_BEFORE_LAST_NORM = re.compile(r"\.\d+\.|emb")
"""In the paths of the layers' norms, and of an embedding's."""
_FIRST_EXPERT = ".0.down_proj.weight"
_STACKING = [(loading.MergeModulelist, 0), (loading.Concatenate, 1)]
"""How transformers stacks experts, and then joins their gates to their up projections."""


class _Origin(NamedTuple):
    """Where a checkpoint has one of the model's tensors."""

    parts: tuple[TensorSlice, ...]
    join: Callable[[Iterator[Tensor]], Tensor] | None = None
    by_expert: tuple[tuple[TensorSlice, ...], ...] = ()
    """If it only stacks them: the parts whose rows make each expert's matrix."""


@contextlib.contextmanager
def foreign_code(architecture: str) -> Iterator[None]:
    """Code that we have never seen may fail in any way. This makes one sentence of it."""
    try:
        yield
    except Exception as error:
        reason = error if isinstance(error, OnwardError) else f"its code raised {error!r}"
        raise OnwardError(f"cannot run {architecture}: {reason}") from error


def build_empty(config: FallbackConfig) -> Any:
    """Parameters take no memory. Buffers, such as RoPE's frequencies, are real."""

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


def declare(model: Any, weights: WeightRegistry) -> None:
    """Each parameter takes its place in the model as soon as it has been loaded."""
    for module in model.modules():
        for name, buffer in module.named_buffers(recurse=False):
            setattr(module, name, buffer.to(weights.device))
    wanted = model.state_dict(keep_vars=True)
    stored = _origins(model, weights, wanted)
    tied = {id(wanted[name]): origin for name, origin in stored.items()}
    table = model.get_input_embeddings()
    embedding = next(f"{path}.weight" for path, module in model.named_modules() if module is table)
    # A head is packed by the gains of the last norm, or else shares its tied embedding.
    for name in sorted(wanted, key=lambda name: (wanted[name].ndim > 1, name != embedding)):
        shape = wanted[name].shape
        # What is not stored gets random weights, or else an error that names it.
        usual = _Origin((TensorSlice.of(name, *shape),))
        origin = stored.get(name) or tied.get(id(wanted[name]), usual)
        params = [weights.add(param) for param in _params(model, name, shape, origin)]
        weights.then(functools.partial(_place, model, name, params, shape, weights.device))


def _origins(model: Any, weights: WeightRegistry, wanted: dict[str, Tensor]) -> dict[str, _Origin]:
    """Stored tensors are renamed and joined as `from_pretrained` would."""
    rules: list[Any] = get_model_conversion_mapping(model)
    renamings = [rule for rule in rules if isinstance(rule, loading.WeightRenaming)]
    converters = [rule for rule in rules if isinstance(rule, loading.WeightConverter)]
    by_pattern = {pattern: rule for rule in converters for pattern in rule.source_patterns}
    shapes, prefix = weights.stored or {}, model.base_model_prefix
    origins: dict[str, _Origin] = {}
    converted: dict[str, dict[TensorSlice, str]] = {}
    for stored in sorted(shapes, key=loading.dot_natural_key):
        name, pattern = loading.rename_source_key(stored, renamings, converters, prefix, wanted)
        if name not in wanted:
            name, pattern = loading.rename_source_key(stored, [], [], prefix, wanted)
        if name in wanted and pattern:
            converted.setdefault(name, {})[TensorSlice.of(stored, *shapes[stored])] = pattern
        elif name in wanted:
            origins.setdefault(name, _Origin((TensorSlice.of(stored, *wanted[name].shape),)))
        elif stored.endswith(_FIRST_EXPERT):
            path = loading.rename_source_key(stored, renamings, [], prefix, wanted)[0]
            origins |= _separate_experts(model, path, stored, wanted)
    for first, patterns in converted.items():
        conversion = _Conversion(model, by_pattern[next(iter(patterns.values()))], first, patterns)
        # It may make several tensors. A dry run says which.
        empty = (torch.empty(part.shape, device="meta") for part in patterns)
        for name, tensor in conversion.run(empty).items():
            TensorSlice.of(name, *wanted[name].shape).check({name: tuple(tensor.shape)})
            join = functools.partial(conversion.make, name)
            origins[name] = _Origin(tuple(patterns), join, conversion.by_expert())
    return origins


def _separate_experts(
    model: Any, path: str, stored: str, wanted: dict[str, Tensor]
) -> dict[str, _Origin]:
    """Tools that quantize save each expert as a Llama's MLP, whatever the model."""
    path, stored = (name.removesuffix(_FIRST_EXPERT) for name in (path, stored))
    if f"{path}.gate_up_proj" not in wanted:
        return {}
    module = model.get_submodule(path)
    is_transposed = getattr(module, "is_transposed", True)
    if is_transposed or not (getattr(module, "is_concatenated", False) and _holds_experts(module)):
        return {}
    count, width, inner = module.down_proj.shape

    def stack(kinds: tuple[str, ...], *shape: int) -> _Origin:
        by_expert = tuple(
            tuple(TensorSlice.of(f"{stored}.{e}.{kind}_proj.weight", *shape) for kind in kinds)
            for e in range(count)
        )
        return _Origin((), by_expert=by_expert)

    return {
        f"{path}.gate_up_proj": stack(("gate", "up"), inner, width),
        f"{path}.down_proj": stack(("down",), width, inner),
    }


class _Conversion(NamedTuple):
    """One of transformers' converters, and the pattern by which it takes each stored tensor."""

    model: Any
    rule: Any
    first_name: str
    patterns: dict[TensorSlice, str]

    def run(self, tensors: Iterator[Tensor]) -> dict[str, Tensor]:
        rule = copy.deepcopy(self.rule)
        for part, pattern in self.patterns.items():
            rule.add_tensor(self.first_name, part.name, pattern, next(tensors))
        made = rule.convert(self.first_name, model=self.model, config=self.model.config)
        return {name: one[0] if isinstance(one, list) else one for name, one in made.items()}

    def make(self, name: str, tensors: Iterator[Tensor]) -> Tensor:
        with foreign_code(type(self.model).__name__):
            return self.run(tensors)[name]

    def by_expert(self) -> tuple[tuple[TensorSlice, ...], ...]:
        steps = [(type(step), getattr(step, "dim", None)) for step in self.rule.operations]
        if steps not in (_STACKING[:1], _STACKING):
            return ()
        kinds = (
            [part for part, own in self.patterns.items() if own == pattern]
            for pattern in self.rule.source_patterns
        )
        return tuple(zip(*kinds, strict=True))


def _params(model: Any, name: str, shape: torch.Size, origin: _Origin) -> list[Param[Any]]:
    """Experts that are stored one by one are loaded so too, and so can stay quantized."""
    module = model.get_submodule(name.rpartition(".")[0])
    role = _role(model, module, name)
    if len(shape) != 3 or not _holds_experts(module):
        return [_param(model, name, shape, origin, role)]
    if origin.by_expert:
        return [MatrixParam(parts, role) for parts in origin.by_expert]
    return [MatrixListParam(origin.parts, role, join=origin.join, count=shape[0])]


def _holds_experts(module: nn.Module) -> bool:
    return "Experts" in type(module).__name__


def _param(model: Any, name: str, shape: torch.Size, origin: _Origin, role: Role) -> Param[Any]:
    path, _, attribute = name.rpartition(".")
    module, parts, join = model.get_submodule(path), origin.parts, origin.join
    if len(shape) == 2 and attribute == "weight":
        if path.endswith(("gate", "router")):  # Rounding these would change the choice of experts.
            return MatrixParam(parts, "float32", join=join)
        if isinstance(module, Conv1D):
            return MatrixParam(parts, role, join=join, transform=Tensor.t)
        if isinstance(module, nn.Linear) or role == "embedding":
            param = MatrixParam(parts, role, join=join)
            if role == "vocabulary":
                param.input_sizes = functools.partial(_norm_sizes, model, module.weight.shape[1])
            return param
    return TensorParam(parts, join=join)


def _place(
    model: Any, name: str, params: list[Param[Any]], shape: torch.Size, device: torch.device
) -> None:
    path, _, attribute = name.rpartition(".")
    match params:
        case [TensorParam() as param]:
            value = nn.Parameter(param.value, False)
        case [MatrixParam(), *_] if len(shape) == 3:
            value = Matrix.of([expert.value for expert in params], shape, device, name)
        case _:
            value = Matrix.of(params[0].value, shape, device, name)
    setattr(model.get_submodule(path), attribute, value)


def _norm_sizes(model: Any, width: int) -> Tensor | None:
    """Of the last norm's outputs, for the head.

    Wrong sizes cost far more than none, so there are none unless that norm is beyond doubt.
    """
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
    with foreign_code(type(model).__name__):
        sizes: Tensor = norms[0](signs).norm(dim=0)  # Some norms add 1 to their gains.
    return sizes


def _role(model: Any, module: nn.Module, name: str) -> Role:
    if module is model.get_input_embeddings():
        return "embedding"
    if module is model.get_output_embeddings():
        return "vocabulary"
    if "attn" in name or "attention" in name:
        return "attention"
    return "gated" if "gate" in name or "up_proj" in name else "down"
