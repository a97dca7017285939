"""A model's tensors: read from safetensors files, sharded or not, or drawn at random."""

import functools
import math
import zlib
from abc import ABC, abstractmethod
from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from onward_protocol.errors import OnwardError
from onward_protocol.hub.fingerprint import fingerprint
from onward_protocol.hub.model_files import ModelFiles
from onward_worker.kernels.operands import Shard
from onward_worker.weights import fp8

_FLOATS = (torch.float32, torch.bfloat16, torch.float16)
_MAX_MAPPED_BYTES = 32 << 20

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


class Checkpoint(ABC):
    shapes: Mapping[str, Shape] | None = None
    """Of its tensors. None if it has whatever is asked of it."""

    def __init__(self, device: torch.device) -> None:
        self.device = device

    @property
    def elements(self) -> int:
        return sum(map(math.prod, (self.shapes or {}).values()))

    def read(self, part: TensorSlice) -> Tensor:
        """As stored, or float32 for FP8. It may map a file: copy it to keep or change it."""
        return part.take(self._read_whole(part)).to(self.device).contiguous()

    def fingerprint(self) -> str:
        """Tells checkpoints of one shape apart, without reading them."""
        return ""

    def unchanged(self) -> AbstractContextManager[None]:
        """For reading again while serving. Raises if the files are not those that were loaded."""
        return nullcontext()

    @abstractmethod
    def _read_whole(self, part: TensorSlice) -> Tensor:
        """Where it can, it leaves the bytes in their file until they are used."""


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
        self, files: ModelFiles, device: torch.device, quantization: fp8.Fp8Config | None = None
    ) -> None:
        super().__init__(device)
        self.shapes: dict[str, Shape] = {}
        self._files, self._quantization = files, quantization
        self._shards: dict[str, Path] = {}
        self._open = functools.lru_cache(1)(_open)
        self._mapped_bytes = 0
        for shard in files.shards():
            try:
                with _open(shard) as file:
                    for name in file.keys():  # noqa: SIM118
                        self._shards[name] = shard
                        self.shapes[name] = tuple(file.get_slice(name).get_shape())
            except (OSError, SafetensorError) as error:
                raise OnwardError(f"cannot read {shard}: {error}") from error

    def fingerprint(self) -> str:
        return fingerprint(set(self._shards.values()))

    def unchanged(self) -> AbstractContextManager[None]:
        return self._files.unchanged()

    def _read_whole(self, part: TensorSlice) -> Tensor:
        part.check(self.shapes)
        name = part.name
        scales = next((name + end for end in fp8.SCALE_ENDINGS if name + end in self.shapes), None)
        if self._quantization is None or scales is None or len(part.shape) < 2:
            return self._load(name, _FLOATS)
        weight, factors = self._load(name, _FLOATS + fp8.DTYPES), self._load(scales, _FLOATS)
        weight, factors = weight.to(self.device), factors.to(self.device)
        return fp8.dequantize(name, weight, factors, self._quantization)

    def _load(self, name: str, dtypes: tuple[torch.dtype, ...]) -> Tensor:
        tensor: Tensor = self._open(self._shards[name]).get_tensor(name)
        # Opening reads a list of all tensors, but closing lets pages leave this process's memory.
        self._mapped_bytes += tensor.nbytes
        if self._mapped_bytes > _MAX_MAPPED_BYTES:
            self._open.cache_clear()
            self._mapped_bytes = 0
        if tensor.dtype not in dtypes:
            fault = "which is not supported"
            if tensor.dtype in fp8.DTYPES:
                fault = "which needs scales, and a quantization_config in config.json"
            raise OnwardError(f"{name} is stored as {tensor.dtype}, {fault}")
        return tensor


def _open(shard: Path) -> Any:
    return safe_open(shard, "pt")
