"""A checkpoint's tensors, from which a reader takes those that make up each quantized weight."""

import re
from abc import abstractmethod
from collections.abc import Collection, Iterator, Mapping
from typing import Annotated

import torch
from pydantic import BaseModel, PlainValidator

from onward_protocol.errors import OnwardError
from onward_worker.weights.checkpoint import Shape, StoredTensor
from onward_worker.weights.readers.tensor_files import FileTensor

_CHANGES_A_WEIGHT = re.compile(
    r"\.(qweight|qzeros|scales|g_idx|(\w+\.)?_?pre_quant_scale|(svdquant_)?lora_[AaBb](\.weight)?"
    r"|weight_(packed|scale\w*|global_scale|zero_point|g_idx))$"
)
"""Scales of activations and of the KV cache do not, since onward rounds neither."""

Decoded = Iterator[tuple[str, StoredTensor]]


class TensorPool:
    def __init__(self, tensors: Mapping[str, FileTensor]) -> None:
        self._tensors = dict(tensors)

    def __contains__(self, name: str) -> bool:
        return name in self._tensors

    def stems(self, ending: str) -> list[str]:
        return [name.removesuffix(ending) for name in self._tensors if name.endswith(ending)]

    def matrices(self) -> list[FileTensor]:
        return [tensor for tensor in self._tensors.values() if len(tensor.shape) > 1]

    def take(self, name: str, dtypes: Collection[torch.dtype], *shapes: Shape) -> FileTensor:
        """It must have one of the `shapes`, if any are given."""
        if (tensor := self._tensors.pop(name, None)) is None:
            raise OnwardError(f"the checkpoint has no tensor {name}")
        if tensor.dtype not in dtypes:
            wanted = " or ".join(map(str, dtypes))
            raise OnwardError(f"{name} is stored as {tensor.dtype}, but its format needs {wanted}")
        if 0 in tensor.shape or (shapes and tensor.shape not in shapes):
            raise misshapen(tensor)
        return tensor

    def find(self, name: str, dtypes: Collection[torch.dtype], *shapes: Shape) -> FileTensor | None:
        return self.take(name, dtypes, *shapes) if name in self else None

    def unexplained(self) -> str | None:
        """A tensor that is left, and cannot be ignored."""
        return next(filter(_CHANGES_A_WEIGHT.search, self._tensors), None)

    def rest(self) -> dict[str, StoredTensor]:
        return {name: StoredTensor(own.shape, own.load) for name, own in self._tensors.items()}


def _refuse_rotation(settings: object) -> None:
    if settings:
        raise ValueError("onward does not run checkpoints whose weights have been rotated")


_Rotation = Annotated[None, PlainValidator(_refuse_rotation)]


class QuantizationMethod(BaseModel):
    """A `quantization_config`. A value that onward cannot honour fails validation."""

    # Each tool has its own name for this, and can write the other tools' formats.
    rotation: _Rotation = None
    rotation_config: _Rotation = None
    hadamard_config: _Rotation = None
    spinquant_config: _Rotation = None
    transform_config: _Rotation = None

    @abstractmethod
    def decode(self, pool: TensorPool) -> Decoded:
        """Each quantized weight, under the name that it would have as floats."""


def misshapen(tensor: FileTensor) -> OnwardError:
    return OnwardError(
        f"{tensor.name} has shape {tensor.shape}, which does not fit the other tensors of its "
        "weight and the quantization_config"
    )
