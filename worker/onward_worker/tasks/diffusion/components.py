"""A pipeline's networks, tokenizers and scheduler. Its files choose no code but what is named."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import diffusers
import torch
import transformers
from safetensors import safe_open

from onward_protocol.control import LoadFormat, WorkerConfig
from onward_protocol.errors import OnwardError
from onward_protocol.hub.model_files import PIPELINE_INDEX, ModelFiles, read_json
from onward_worker import host
from onward_worker.kernels.platforms import Platform
from onward_worker.loader.model_loader import choose_bits, choose_dtype
from onward_worker.loader.sizing import check_memory
from onward_worker.tasks.diffusion.cpu import pack_linears

_REFUSED_SETTINGS = {
    *("quantization_config", "transformers_weights"),
    *("attn_implementation", "_attn_implementation"),
}
"""With these, the libraries would read other files or fetch kernels."""
_OLDER_NAMES = {"PixArtTransformer2DModel": ["Transformer2DModel"]}
"""The first checkpoints name the class that it was split from."""
_VOCABULARIES = ("tokenizer.json", "spiece.model", "vocab.json")
_TOKENIZER_SETTINGS = ("tokenizer_config.json", "special_tokens_map.json", "added_tokens.json")


class Components:
    def __init__(self, files: ModelFiles, config: WorkerConfig, platform: Platform) -> None:
        self._files, self._config, self._platform = files, config, platform
        self._index = read_json(files.require(PIPELINE_INDEX))
        self.pipeline = str(self._index.get("_class_name"))
        self.device, self.dtype = torch.device(platform.device_type), choose_dtype(config.dtype)
        # In 16 bits torch is slow on most CPUs. There, it is the packed weights that are narrow.
        if platform.packs_weights or (config.dtype == "auto" and not platform.is_accelerator):
            self.dtype = torch.float32
        self._bits = choose_bits(config, platform).down
        self.elements = 0
        """Of all the networks."""
        for library in (diffusers, transformers):
            library.utils.logging.disable_progress_bar()
            library.utils.logging.set_verbosity_error()

    def prompt_tokens(self, most: int) -> int:
        if (wanted := self._config.max_model_len or most) > most:
            raise OnwardError(f"--max-model-len {wanted} is more than a prompt's {most} tokens")
        return wanted

    def scheduler(self, *known: str) -> Any:
        kind = getattr(diffusers, self._class_name("scheduler", *known))
        return kind.from_config(read_json(self._files.require("scheduler/scheduler_config.json")))

    def tokenizer(self, part: str, name: str) -> Any:
        self._class_name(part, name, f"{name}Fast")
        vocabulary = self._files.require(*(f"{part}/{file}" for file in _VOCABULARIES))
        if vocabulary.name == "vocab.json":
            self._files.require(f"{part}/merges.txt")
        for file in _TOKENIZER_SETTINGS:
            self._files.find(f"{part}/{file}")
        with self._naming_errors(part):
            return getattr(transformers, name).from_pretrained(vocabulary.parent)

    def networks(self, **names: str) -> list[Any]:
        """A class for each part. No weights are fetched unless all of them would fit."""
        builders = {part: self._builder(part, name) for part, name in names.items()}
        skeletons = {}
        for part, build in builders.items():
            with self._naming_errors(part), torch.device("meta"):
                skeletons[part] = build()
        self.elements = sum(skeleton.num_parameters() for skeleton in skeletons.values())
        size = self.elements * (self._bits / 8 if self._bits else self.dtype.itemsize)
        check_memory(f"loading {self._files.name}", size, self.free_bytes())
        if self._config.load_format != LoadFormat.DUMMY:
            for part in names:  # A fault in the last one's files need not wait for the others.
                self._shards(part)
        return [self._load(part, type(skeletons[part]), builders[part]) for part in names]

    def free_bytes(self) -> int:
        if not self._platform.is_accelerator:
            return host.memory_share()
        free, total = self._platform.runtime.mem_get_info()
        return int(free - total * (1 - self._config.gpu_memory_utilization))

    def _builder(self, part: str, name: str) -> Callable[[], Any]:
        """Of the network, with random weights."""
        self._class_name(part, name, *_OLDER_NAMES.get(name, ()))
        self._files.refuse_adapter(part)
        settings = read_json(self._files.require(f"{part}/config.json"))
        for setting in sorted(settings.keys() & _REFUSED_SETTINGS):
            raise OnwardError(f"{setting} in {part}/config.json is not supported")
        if not part.startswith("text_encoder"):
            return lambda: getattr(diffusers, name).from_config(settings)
        kind = getattr(transformers, name)
        return lambda: kind(kind.config_class.from_dict(settings))

    def _load(self, part: str, kind: Any, build: Callable[[], Any]) -> Any:
        is_dummy = self._config.load_format == LoadFormat.DUMMY
        torch.manual_seed(0)  # Every replica draws the same dummy weights.
        network = build() if is_dummy else self._read(part, kind)
        if self._platform.packs_weights:
            pack_linears(network, self._bits)
        if self._platform.packs_weights or is_dummy:
            torch.nn.Module.to(network, self.dtype)
        if not self._platform.is_accelerator:
            # The libraries leave tensors mapped, where they would change with their file.
            for tensor in (*network.parameters(), *network.buffers()):
                tensor.data = tensor.data.clone()
        return network.to(self.device).eval()

    def _shards(self, part: str) -> list[Path]:
        stem = "model" if part.startswith("text_encoder") else "diffusion_pytorch_model"
        return self._files.shards(f"{part}/{stem}", pickles=False)

    def _read(self, part: str, kind: Any) -> Any:
        first, *_ = self._shards(part)
        with self._naming_errors(part):
            dtype = self.dtype
            if (
                self._platform.packs_weights
            ):  # Until they are packed, they stay as narrow as stored.
                with safe_open(first, "pt") as file:
                    dtype = file.get_tensor(file.keys()[-1]).dtype
            network, report = kind.from_pretrained(
                self._files.folder / part,
                dtype=dtype,
                use_safetensors=True,
                output_loading_info=True,
            )
        if missing := report["missing_keys"]:
            raise OnwardError(f"the {part} of {self._files.name} lacks {min(missing)}")
        return network

    @contextmanager
    def _naming_errors(self, part: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # Each library has several kinds.
            raise OnwardError(f"cannot load the {part} of {self._files.name}: {error}") from error

    def _class_name(self, part: str, *known: str) -> str:
        match self._index.get(part):
            case ["diffusers" | "transformers", str(name)] if name in known:
                return name
            case other:
                raise OnwardError(f"the {part} is {other}; supported: {', '.join(known)}")
