"""One model's files, from which it can be built at several precisions."""

import functools
import sys
from dataclasses import replace

import torch
from tqdm import tqdm

from onward_protocol.control import LoadFormat, Quantization, WorkerConfig
from onward_protocol.errors import OnwardError
from onward_protocol.hub.image_settings import read_image_settings
from onward_protocol.hub.model_files import ModelFiles
from onward_worker.distributed.groups import Ranks
from onward_worker.kernels import ops, platforms
from onward_worker.layers.kv_cache import KVCache
from onward_worker.loader.footprint import describe_expansion, least_bytes
from onward_worker.loader.sizing import Sizing
from onward_worker.models.base import Model
from onward_worker.models.decoder import Decoder
from onward_worker.models.registry import identify
from onward_worker.weights import formats
from onward_worker.weights.checkpoint import Checkpoint, RandomCheckpoint
from onward_worker.weights.loader import WeightLoader
from onward_worker.weights.params import WeightRegistry
from onward_worker.weights.readers import open_checkpoint

_DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}
_DTYPES |= {"float": torch.float32, "half": torch.float16}


class ModelLoader:
    def __init__(
        self, config: WorkerConfig, platform: platforms.Platform, files: ModelFiles | None = None
    ) -> None:
        self.worker, self.platform = config, platform
        self.bits, self.ranks = choose_bits(config, platform), Ranks(layout=config.rank)
        self._device = torch.device(platform.device_type)
        self.files = files or ModelFiles(config.model, config.revision)
        self._family, self.config = identify(self.files)
        if not self._family.replayable:
            fact = f"{self.config.architecture} runs through transformers' code"
            if config.deterministic and platform.is_accelerator:
                raise OnwardError(f"--deterministic cannot be honoured: {fact}")
            print(f"onward: {fact}, which is slower than a family of onward's", file=sys.stderr)
        self._dtype = choose_dtype(config.dtype, self.config.dtype)
        if config.rank.tensor_size > 1 and not issubclass(self._family, Decoder):
            raise OnwardError(
                f"--tensor-parallel-size cannot divide {self.config.architecture}: "
                "use --data-parallel-size"
            )

    @functools.cached_property
    def checkpoint(self) -> Checkpoint:
        """Downloads the weights, so it waits until the settings have been checked."""
        if self.worker.load_format == LoadFormat.DUMMY:
            return RandomCheckpoint(self._device, self._dtype)
        quantization = self.config.quantization_config
        return open_checkpoint(self.files, self._device, quantization)

    @functools.cached_property
    def _weight_loader(self) -> WeightLoader:
        limit, packers = self.worker.weight_cache_bytes, (ops.pack_weight, ops.pack_quantized)
        users = (*packers, ops.linear, ops.embed, ops.expert_linear)
        # Only the CPU kernels' own packing is slow, and its formats known.
        if not (limit and self.platform.uses_numba) or any(op.provider for op in users):
            return WeightLoader(self.checkpoint)
        from onward_worker.weights.packed_cache import PackedCache

        settings = self.files.require("config.json").read_bytes(), self.config.quantization_config
        return WeightLoader(self.checkpoint, PackedCache(limit), settings)

    def build(
        self,
        sizing: Sizing,
        bits: formats.WeightBits,
        task: str = "Loading weights",
        *,
        with_head: bool = True,
        drafts: bool = False,
    ) -> Model:
        """The model declares its weights, and they are read only if all are there and fit."""
        ranks = self.ranks
        if drafts:  # Its experts stay where they are.
            fixed = replace(ranks.layout, balances_experts=False, redundant_experts=0)
            ranks = ranks._replace(layout=fixed)
        weights = self._registry(ranks)
        model = self._family(self.config, weights, sizing.context)
        if with_head:
            model.load_head(weights)
        if self.config.takes_images and not drafts:
            model.load_tower(weights, read_image_settings(self.files))
        total, quiet = weights.elements, self.worker.rank.local_index > 0
        self._check_memory(sizing, weights, bits)
        with tqdm(total=total, disable=quiet, desc=task, unit="", unit_scale=True) as bar:
            self._weight_loader.load(weights, bits, bar.update, self._label(bits))
        expansion = describe_expansion(weights, self.checkpoint)
        if expansion and bits == self.bits and not quiet:
            print(f"onward: {expansion}", file=sys.stderr)
        return model

    def _check_memory(
        self, sizing: Sizing, weights: WeightRegistry, bits: formats.WeightBits
    ) -> None:
        def size(quantization: Quantization) -> float:
            own = choose_bits(replace(self.worker, quantization=quantization), self.platform)
            return least_bytes(weights, own, self.checkpoint)

        smaller = formats.quantizations(self.platform)
        choices = ((quantization, size(quantization)) for quantization in smaller)
        sizing.check_weights(least_bytes(weights, bits, self.checkpoint), choices)

    def _label(self, bits: formats.WeightBits, part: str = "") -> str:
        rank = self.worker.rank
        kind = self.worker.quantization if bits == self.bits else "self-draft"
        dtype = self.worker.dtype != "auto" and self.worker.dtype
        details = [dtype, kind, part, rank.size > 1 and f"rank {rank.index} of {rank.size}"]
        return ", ".join([self.files.name, *(str(detail) for detail in details if detail)])

    def build_predictor(self, model: Model) -> Model | None:
        """The checkpoint's own MTP layer, if it has one."""
        if predictor := model.load_predictor(self._registry(self.ranks)):
            self._weight_loader.load(
                predictor.weights, self.bits, label=self._label(self.bits, "MTP")
            )
        return predictor

    def _registry(self, ranks: Ranks) -> WeightRegistry:
        return WeightRegistry(self._device, self._dtype, ranks, self.checkpoint.shapes)

    def allocate_cache(self, model: Model, blocks: int) -> KVCache:
        return KVCache(model.kv_cache_specs, blocks, self._device)

    def block_bytes(self, model: Model) -> int:
        return self.allocate_cache(model, 1).nbytes


def choose_bits(config: WorkerConfig, platform: platforms.Platform) -> formats.WeightBits:
    if config.quantization:
        return formats.quantized_bits(config.quantization, platform)
    if platform.packs_weights and choose_dtype(config.dtype) != torch.float32:
        return formats.CPU_DEFAULT
    return formats.WeightBits()


def choose_dtype(wanted: str, stored: str | None = None) -> torch.dtype:
    if wanted == "auto":
        return torch.float16 if stored == "float16" else torch.bfloat16
    if wanted not in _DTYPES:
        raise OnwardError(
            f"unknown dtype {wanted!r}; the supported ones are auto, {', '.join(_DTYPES)}"
        )
    return _DTYPES[wanted]
