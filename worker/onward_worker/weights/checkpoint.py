"""A model's tensors, by the names and shapes that transformers gives them, stored or random."""

import math
import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from onward_protocol.errors import OnwardError
from onward_protocol.hub.fingerprint import fingerprint
from onward_protocol.hub.model_files import ModelFiles
from onward_worker.kernels.operands import Shard
from onward_worker.kernels.quantized import QuantizedMatrix, concatenate

_FLOATS = (torch.float32, torch.bfloat16, torch.float16)

Shape = tuple[int, ...]
Extent = int | Shard | tuple[Shard, ...]
"""Of one dimension: all of it, a shard, or several shards end to end."""


class TensorSlice(NamedTuple):
    """What one rank needs of one stored tensor."""

    name: str
    shards: tuple[tuple[Shard, ...], ...]
    """For each stored dimension."""
    transposed: bool = False
    """Whether a matrix is stored as [inputs, outputs]."""

    @classmethod
    def of(cls, name: str, *shape: Extent, transposed: bool = False) -> "TensorSlice":
        shards = ((Shard.of(size),) if isinstance(size, int | Shard) else size for size in shape)
        return cls(name, tuple(shards), transposed)

    @property
    def shape(self) -> Shape:
        """Of the whole stored tensor."""
        return tuple(shards[0].total for shards in self.shards)

    @property
    def elements(self) -> int:
        return math.prod(sum(shard.size for shard in shards) for shards in self.shards)

    def check(self, stored: Mapping[str, Shape]) -> None:
        if self.name not in stored:
            raise OnwardError(f"the checkpoint has no tensor {self.name}")
        if (shape := stored[self.name]) != self.shape:
            raise OnwardError(f"{self.name} has shape {shape}; config.json gives {self.shape}")

    def take(self, whole: Tensor) -> Tensor:
        for dim, shards in enumerate(self.shards):
            pieces = [whole.narrow(dim, shard.start, shard.size) for shard in shards]
            whole = pieces[0] if len(pieces) == 1 else torch.cat(pieces, dim)
        return whole.t() if self.transposed else whole

    def take_quantized(self, whole: QuantizedMatrix) -> QuantizedMatrix | None:
        """`whole` is [outputs, inputs]. None if the slice would tear its groups of columns."""
        *rows, (columns, *others) = self.shards[::-1] if self.transposed else self.shards
        if others or (whole.order is not None and columns.size < columns.total):
            return None
        for dim, shards in enumerate(rows):
            joined = concatenate([whole.narrow(dim, own.start, own.size) for own in shards], dim)
            assert joined is not None
            whole = joined
        return whole.narrow(-1, columns.start, columns.size)


class StoredFormat(NamedTuple):
    name: str
    """For the log, such as Q4_K."""
    bits: float
    """For each weight, with its share of the scales."""
    codes: Literal["integers", "fp8"] | None = "integers"
    """None if it is read as floats."""

    def runs_on(self, device: torch.device) -> bool:
        """Whether it can usually be kept as it is there."""
        return self.codes == "integers" or (self.codes == "fp8" and device.type != "cpu")


class StoredTensor(NamedTuple):
    """What a reader makes of a file, as if the model had been saved without quantization."""

    shape: Shape
    load: Callable[[], Tensor | QuantizedMatrix]
    """On the host. Where it can, it leaves the bytes in their file until they are used."""
    format: StoredFormat | None = None
    """If it is quantized, even in a way that `load` has to expand to floats."""
    transposed: bool = False
    """Whether `shape` is [inputs, outputs], as for GPT-2, while `load` gives [outputs, inputs]."""


class Checkpoint(ABC):
    shapes: Mapping[str, Shape] | None = None
    """Of its tensors. None if it has whatever is asked of it."""
    has_codes = False
    """Whether some are quantized, in a format that the device can run."""

    def __init__(self, device: torch.device) -> None:
        self.device = device

    @property
    def elements(self) -> int:
        return sum(map(math.prod, (self.shapes or {}).values()))

    def read(self, part: TensorSlice) -> Tensor:
        """As stored, or float32 if quantized. It may map a file: copy it to keep or change it."""
        return part.take(self._read_whole(part)).to(self.device).contiguous()

    def read_quantized(self, part: TensorSlice) -> QuantizedMatrix | None:
        """None if it can only be read as floats."""
        return None

    def format_of(self, part: TensorSlice) -> StoredFormat | None:
        return None

    def fingerprint(self) -> str:
        """Tells checkpoints of one shape apart, without reading them."""
        return ""

    def digest(self) -> str | None:
        """Of every byte, if its files are watched. Raises if they have changed since."""
        return None

    def unchanged(self) -> AbstractContextManager[None]:
        """For reading again while serving. Raises if the files are not those that were loaded."""
        return nullcontext()

    @abstractmethod
    def _read_whole(self, part: TensorSlice) -> Tensor: ...


class RandomCheckpoint(Checkpoint):
    """For timing a model's shape without its files. Every start draws the same weights."""

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        super().__init__(device)
        self._dtype = dtype

    def _read_whole(self, part: TensorSlice) -> Tensor:
        torch.manual_seed(zlib.crc32(part.name.encode()))
        is_norm = len(part.shape) == 1 and part.name.endswith(".weight")
        tensor = torch.empty(part.shape, dtype=self._dtype, device=self.device)
        return tensor.normal_(mean=float(is_norm), std=0.02)


class StoredCheckpoint(Checkpoint):
    def __init__(
        self,
        files: ModelFiles,
        paths: Sequence[Path],
        tensors: Mapping[str, StoredTensor],
        device: torch.device,
    ) -> None:
        """The `tensors` lie in those of the `files` that are at `paths`."""
        super().__init__(device)
        self.shapes: dict[str, Shape] = {name: tensor.shape for name, tensor in tensors.items()}
        self._files, self._paths, self._tensors = files, paths, tensors
        self.has_codes = any(own.format and own.format.runs_on(device) for own in tensors.values())

    def read_quantized(self, part: TensorSlice) -> QuantizedMatrix | None:
        part.check(self.shapes)
        stored = self._tensors[part.name]
        if stored.format is None or stored.transposed != part.transposed:
            return None
        if not isinstance(whole := stored.load(), QuantizedMatrix):
            return None
        own = part.take_quantized(whole)
        return own and own.to(self.device)

    def format_of(self, part: TensorSlice) -> StoredFormat | None:
        return self._tensors[part.name].format

    def fingerprint(self) -> str:
        return fingerprint(self._paths)

    def digest(self) -> str | None:
        return self._files.digest(self._paths)

    def unchanged(self) -> AbstractContextManager[None]:
        return self._files.unchanged()

    def _read_whole(self, part: TensorSlice) -> Tensor:
        part.check(self.shapes)
        stored = self._tensors[part.name]
        if isinstance(tensor := stored.load(), QuantizedMatrix):
            tensor = tensor.to(self.device).dequantize()
        if tensor.dtype not in _FLOATS:
            raise OnwardError(
                f"{part.name} is stored as {tensor.dtype}, which needs scales, and a "
                "quantization_config in config.json that onward supports"
            )
        return tensor.mT if stored.transposed else tensor
