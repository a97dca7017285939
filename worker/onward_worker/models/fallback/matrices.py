"""Stand-ins for a model's large parameters, which hand their matmuls to `ops.linear`."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from onward_protocol.errors import OnwardError
from onward_worker.kernels import ops
from onward_worker.kernels.operands import Weight
from onward_worker.models.fallback.replays import Replayer

_DESCRIPTIONS = frozenset({"__get__", "__len__", "__repr__", "dim", "size", "is_floating_point"})
_CASTS = (Tensor.to, Tensor.type, Tensor.float)
_TRANSPOSE = vars(torch._C.TensorBase)["T"].__get__


class Matrix(nn.Parameter):
    """Looks like a float32 tensor, but holds only packed weights: one, or one for each expert."""

    packed: "Weight | list[Matrix]"
    label: str
    replayer: Replayer

    @classmethod
    def of(
        cls, packed: Weight | list[Weight], shape: torch.Size, device: torch.device, label: str
    ) -> "Matrix":
        shell = torch.full((), torch.nan, device=device).expand(shape)
        matrix = Tensor._make_subclass(cls, shell)
        matrix.label = label
        if isinstance(packed, Weight):
            matrix.packed, matrix.replayer = packed, Replayer(packed.matrix)
        else:
            matrix.packed = [
                cls.of(one, shape[1:], device, f"{label}.{i}") for i, one in enumerate(packed)
            ]
        return matrix

    def project(self, x: Tensor, bias: Tensor | None = None) -> Tensor:
        (*leading, width), weight = x.shape, self.packed
        assert isinstance(weight, Weight)
        output = self.replayer.run(lambda rows: ops.linear(rows, weight), x.reshape(-1, width))
        if bias is not None:
            output += bias
        return output.view(*leading, output.shape[1])

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        match args:
            case (x, Matrix(packed=Weight()) as matrix, *bias) if func is functional.linear:
                return matrix.project(x, *bias, **kwargs or {})
            case (bias, x, Matrix(packed=Weight()) as matrix) if func is torch.addmm:
                return matrix.project(x, bias)  # A Conv1D, which was packed transposed.
            case (ids, Matrix(packed=Weight() as weight), *_) if func is functional.embedding:
                return ops.embed(weight, ids.flatten().int()).view(*ids.shape, args[1].shape[1])
            case (Matrix(packed=list() as experts), index) if func is Tensor.__getitem__:
                return experts[index]
            case (Matrix(packed=Weight()) as matrix,) if func == _TRANSPOSE:
                return _Transposed(matrix)
            case (Matrix() as matrix, *_) if func in _CASTS:
                return matrix
        if func.__name__ in _DESCRIPTIONS:
            with torch._C.DisableTorchFunctionSubclass():
                if not isinstance(description := func(*args, **kwargs or {}), Tensor):
                    return description
        label = next((arg.label for arg in args if isinstance(arg, Matrix)), "a weight")
        raise OnwardError(f"it passes {label} to {func.__name__}, and not to a linear layer")


class _Transposed(NamedTuple):
    """For `x @ matrix.T`."""

    matrix: Matrix

    def __rmatmul__(self, x: Tensor) -> Tensor:
        return self.matrix.project(x)
