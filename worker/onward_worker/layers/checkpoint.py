"""A model's tensors: read from safetensors files, sharded or not, or drawn at random."""

import math
import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from onward_protocol.errors import OnwardError
from onward_protocol.model_files import ModelFiles, read_json
from onward_worker.kernels.operands import Weight
from onward_worker.layers import fp8
from onward_worker.layers.formats import WeightBits

_FLOATS = (torch.float32, torch.bfloat16, torch.float16)


class Checkpoint(ABC):
    """Hands layers their parameters, and says on which device and in which dtype they run."""

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.device, self.dtype = device, dtype
        self.bits = WeightBits()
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

    @abstractmethod
    def read(self, name: str, *shape: int) -> Tensor:
        """As stored, or float32 for FP8. On a CPU it may map a file: copy what must be kept."""


class RandomCheckpoint(Checkpoint):
    """For timing a model's shape without its files. Every start draws the same weights."""

    def read(self, name: str, *shape: int) -> Tensor:
        self.on_read(math.prod(shape))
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
        self._quantization = quantization
        entry = files.require("model.safetensors", "model.safetensors.index.json")
        shards = [entry]
        if entry.suffix == ".json":
            names = set(read_json(entry).get("weight_map", {}).values())
            shards = [files.require(name) for name in sorted(names)]
        self._shards: dict[str, Path] = {}
        for shard in shards:
            try:
                with safe_open(shard, "pt") as file:
                    for name in file.keys():  # noqa: SIM118
                        self._shards[name] = shard
                        self.shapes[name] = tuple(file.get_slice(name).get_shape())
            except (OSError, SafetensorError) as error:
                raise OnwardError(f"cannot read {shard}: {error}") from error

    def read(self, name: str, *shape: int) -> Tensor:
        if name not in self:
            raise OnwardError(f"the checkpoint has no tensor {name}")
        check_shape(name, self.shapes[name], shape)
        self.on_read(math.prod(shape))
        scales = next((name + end for end in fp8.SCALE_ENDINGS if name + end in self), None)
        if self._quantization is None or scales is None or len(shape) < 2:
            return self._load(name, _FLOATS)
        weight = self._load(name, _FLOATS + fp8.DTYPES)
        return fp8.dequantize(name, weight, self._load(scales, _FLOATS), self._quantization)

    def _load(self, name: str, dtypes: tuple[torch.dtype, ...]) -> Tensor:
        # Opened anew each time, so that pages already read leave this process's memory.
        with safe_open(self._shards[name], "pt") as file:
            tensor: Tensor = file.get_tensor(name)
        if tensor.dtype not in dtypes:
            fault = "which is not supported"
            if tensor.dtype in fp8.DTYPES:
                fault = "which needs scales, and a quantization_config in config.json"
            raise OnwardError(f"{name} is stored as {tensor.dtype}, {fault}")
        return tensor.to(self.device)


def check_shape(name: str, stored: tuple[int, ...], expected: tuple[int, ...]) -> None:
    if stored != expected:
        raise OnwardError(f"{name} has shape {tuple(stored)}; config.json gives {tuple(expected)}")
