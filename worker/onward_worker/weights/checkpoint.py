"""A model's tensors: read from safetensors files, sharded or not, or drawn at random."""

import functools
import math
import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from onward_protocol.errors import OnwardError
from onward_protocol.hub.fingerprint import fingerprint
from onward_protocol.hub.model_files import ModelFiles
from onward_worker.distributed.groups import Ranks
from onward_worker.kernels.operands import Shard, Weight
from onward_worker.weights import fp8
from onward_worker.weights.formats import WeightBits

_FLOATS = (torch.float32, torch.bfloat16, torch.float16)
_MOST_MAPPED_BYTES = 32 << 20


class Checkpoint(ABC):
    """Hands layers their parameters, and says on which device and in which dtype they run."""

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.device, self.dtype = device, dtype
        self.bits, self.ranks = WeightBits(), Ranks()
        self.packed: dict[tuple[object, ...], Weight] = {}
        """By names and bits, so that tied layers and a draft copy share what they can."""
        self._joined = torch.empty(0, device=device)
        self.shapes: dict[str, tuple[int, ...]] = {}
        """Of the tensors that are known before any is read."""
        self.on_read: Callable[[int], None] = lambda elements: None

    @property
    def elements(self) -> int:
        return sum(map(math.prod, self.shapes.values()))

    def __contains__(self, name: str) -> bool:
        """Whether a tensor that config.json does not call for is there anyway."""
        return name in self.shapes

    def join_briefly(self, parts: list[Tensor]) -> Tensor:
        """Valid until the next call. Reusing memory saves a third of the loading time."""
        if len(parts) == 1:
            return parts[0]
        self._joined = self._joined.to(parts[0].dtype).resize_(0)
        return torch.cat(parts, out=self._joined)

    def read(self, name: str, *shape: int | Shard) -> Tensor:
        """As stored, or float32 for FP8. It may map a file: copy it to keep or change it."""
        parts = [Shard.of(size) for size in shape]
        whole = self._read_whole(name, tuple(part.total for part in parts))
        self.on_read(math.prod(part.size for part in parts))
        own = whole[tuple(slice(part.start, part.stop) for part in parts)]
        return own.to(self.device).contiguous()

    def fingerprint(self) -> str:
        """Tells checkpoints of one shape apart, without reading them."""
        return ""

    def unchanged(self) -> AbstractContextManager[None]:
        """For reading again while serving. Raises if the files are not those that were loaded."""
        return nullcontext()

    @abstractmethod
    def _read_whole(self, name: str, shape: tuple[int, ...]) -> Tensor:
        """Where it can, it leaves the bytes in their file until they are used."""


class RandomCheckpoint(Checkpoint):
    """For timing a model's shape without its files. Every start draws the same weights."""

    def _read_whole(self, name: str, shape: tuple[int, ...]) -> Tensor:
        torch.manual_seed(zlib.crc32(name.encode()))
        is_norm = len(shape) == 1 and name.endswith(".weight")
        tensor = torch.empty(shape, dtype=self.dtype, device=self.device)
        return tensor.normal_(mean=float(is_norm), std=0.02)


class StoredCheckpoint(Checkpoint):
    def __init__(
        self,
        files: ModelFiles,
        device: torch.device,
        dtype: torch.dtype,
        quantization: fp8.Fp8Config | None = None,
    ) -> None:
        super().__init__(device, dtype)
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

    def _read_whole(self, name: str, shape: tuple[int, ...]) -> Tensor:
        if name not in self:
            raise OnwardError(f"the checkpoint has no tensor {name}")
        check_shape(name, self.shapes[name], shape)
        scales = next((name + end for end in fp8.SCALE_ENDINGS if name + end in self), None)
        if self._quantization is None or scales is None or len(shape) < 2:
            return self._load(name, _FLOATS)
        weight, factors = self._load(name, _FLOATS + fp8.DTYPES), self._load(scales, _FLOATS)
        weight, factors = weight.to(self.device), factors.to(self.device)
        return fp8.dequantize(name, weight, factors, self._quantization)

    def _load(self, name: str, dtypes: tuple[torch.dtype, ...]) -> Tensor:
        tensor: Tensor = self._open(self._shards[name]).get_tensor(name)
        # Opening reads a list of all tensors, but closing lets pages leave this process's memory.
        self._mapped_bytes += tensor.nbytes
        if self._mapped_bytes > _MOST_MAPPED_BYTES:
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


def check_shape(name: str, stored: tuple[int, ...], expected: tuple[int, ...]) -> None:
    if stored != expected:
        raise OnwardError(f"{name} has shape {tuple(stored)}; config.json gives {tuple(expected)}")
