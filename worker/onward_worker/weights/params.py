"""What a model declares of its weights. Nothing here reads a tensor: see `WeightLoader`."""

from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

from onward_worker.distributed.groups import Ranks
from onward_worker.kernels.operands import Activation, Weight
from onward_worker.weights.checkpoint import Extent, Shape, TensorSlice
from onward_worker.weights.formats import Role

_Value = TypeVar("_Value")
_Declared = TypeVar("_Declared", bound="Param[Any]")


@dataclass(eq=False)
class Param(Generic[_Value]):
    """One weight: where a checkpoint has it and, once it has been loaded, its `value`."""

    parts: tuple[TensorSlice, ...]
    _: KW_ONLY
    join: Callable[[Iterator[Tensor]], Tensor] | None = None
    """Makes one tensor of the parts. By default they are concatenated along the first dimension."""
    transform: Callable[[Tensor], Tensor] | None = None
    """Of that tensor, which it must not change in place."""
    value: _Value = field(init=False, repr=False)

    @property
    def description(self) -> object:
        """All but its functions, which have no text that stays the same between processes."""
        plain = {name: v for name, v in vars(self).items() if name != "value" and not callable(v)}
        return type(self).__name__, plain


class TensorParam(Param[Tensor]):
    """Kept as a float32 tensor, like a norm's gains."""


@dataclass(eq=False)
class PackedParam(Param[_Value]):
    """Packed for the platform's matmul, in the format that the loader chooses for its `role`."""

    role: Role
    _: KW_ONLY
    bias: tuple[TensorSlice, ...] = ()
    count: int = 1
    """Of the matrices in a stack."""
    gated: bool = False
    """The first half of the outputs gates the second."""
    activation: Activation = Activation.NONE
    input_sizes: Callable[[], Tensor | None] | None = None
    """How large each input usually is, so that integers can be rounded to suit.

    It may use the weights that were declared earlier.
    """


class MatrixParam(PackedParam[Weight]):
    """The [outputs, inputs] matrix of a linear layer, or an embedding table."""

    @property
    def key(self) -> Hashable:
        """Equal for declarations that can share one packed weight, if their formats are too."""
        return self.parts, self.join, self.transform, self.bias, self.gated, self.activation


class ExpertsParam(PackedParam[Weight]):
    """A stack of `count` matrices, packed as one weight. It is never shared, since experts move."""


class MatrixListParam(PackedParam[list[Weight]]):
    """A stack whose matrices are packed one by one."""


class WeightRegistry:
    """Collects a model's declarations, in the order in which they will be loaded."""

    pack_again: Callable[[ExpertsParam], Weight]
    """Reads experts while serving. The loader sets it, if the ranks balance their experts."""
    cache_key: str | None = None
    """The loader sets it, if the packed cache holds them."""

    def __init__(
        self,
        device: torch.device,
        dtype: torch.dtype,
        ranks: Ranks | None = None,
        stored: Mapping[str, Shape] | None = None,
    ) -> None:
        """`stored` lists a checkpoint's tensors. Without it, a family assumes its usual names."""
        self.device, self.dtype, self.ranks, self.stored = device, dtype, ranks or Ranks(), stored
        self.steps: list[Param[Any] | Callable[[], object]] = []
        self.stored_as: Callable[[TensorSlice], TensorSlice] = lambda part: part
        """From what a layer declares to what the checkpoint calls it."""

    def __contains__(self, name: str) -> bool:
        """Whether the checkpoint has a tensor of this name."""
        return self.stored is not None and name in self.stored

    @property
    def params(self) -> list[Param[Any]]:
        return [step for step in self.steps if isinstance(step, Param)]

    @property
    def elements(self) -> int:
        """Those that this rank loads. Tied weights count once."""
        return sum(part.elements for part in {p for param in self.params for p in param.parts})

    def add(self, param: _Declared) -> _Declared:
        self.steps.append(self.resolve(param))
        return param

    def tensor(
        self, name: str, *shape: Extent, transform: Callable[[Tensor], Tensor] | None = None
    ) -> TensorParam:
        return self.add(TensorParam((TensorSlice.of(name, *shape),), transform=transform))

    def then(self, step: Callable[[], object]) -> None:
        """Every load runs `step` once it has filled all that has been declared so far."""
        self.steps.append(step)

    def resolve(self, param: _Declared) -> _Declared:
        """Gives it the checkpoint's names, and refuses it if the checkpoint lacks them."""
        param.parts = tuple(map(self._resolve, param.parts))
        if isinstance(param, PackedParam):
            param.bias = tuple(map(self._resolve, param.bias))
        return param

    def _resolve(self, part: TensorSlice) -> TensorSlice:
        part = self.stored_as(part)
        if self.stored is not None:
            part.check(self.stored)
        return part
