"""A GGUF model, which stands in for the folder that transformers would have saved."""

import json
from collections.abc import Callable, Sequence
from pathlib import Path, PosixPath
from typing import Any

from gguf import PoolingType

from onward_protocol.hub.gguf.config import derive_config
from onward_protocol.hub.gguf.header import read_headers
from onward_protocol.hub.gguf.vocabulary import GgufVocabulary

_POOLING_MODES = {PoolingType.MEAN: "mean", PoolingType.CLS: "cls", PoolingType.LAST: "lasttoken"}
_MODULES = {"Transformer": "", "Pooling": "1_Pooling", "Normalize": "2_Normalize"}
_SAMPLING = {
    "temp": "temperature",
    "top_p": "top_p",
    "min_p": "min_p",
    "penalty_repeat": "repetition_penalty",
}


class EmbeddedFile(PosixPath):
    """A JSON file that exists only in memory, such as model.gguf/config.json. It is read whole."""

    derive: Callable[[], object]

    def read_text(self, *_: object, **__: object) -> str:
        return json.dumps(self.derive(), ensure_ascii=False, separators=(",", ":"))

    def read_bytes(self) -> bytes:
        return self.read_text().encode()


class GgufModel:
    def __init__(self, paths: Sequence[Path]) -> None:
        """Refuses at once all that it can without decoding the vocabulary."""
        self.paths = paths
        self._metadata, self.tensors = read_headers(paths)
        self.config = derive_config(self._metadata, self.tensors)
        self.architecture = self._metadata.require("general.architecture", str)
        self._vocabulary = GgufVocabulary(self._metadata)
        self.config["eos_token_id"] = self._vocabulary.declared_end_tokens() or None
        self._files: dict[str, Callable[[], object]] = {
            "config.json": lambda: self.config,
            "generation_config.json": self._generation_config,
            "tokenizer.json": self._vocabulary.tokenizer_json,
            "tokenizer_config.json": self._vocabulary.tokenizer_config,
            **self._pooling_files(),
        }

    def find(self, name: str) -> Path | None:
        if name not in self._files:
            return None
        file = EmbeddedFile(self.paths[0], name)
        file.derive = self._files[name]
        return file

    def _generation_config(self) -> dict[str, Any]:
        own = self._metadata.section("general.sampling")
        sampling = {
            field: round(own.require(key, float), 6)  # As float32, 0.7 is 0.699999988.
            for key, field in _SAMPLING.items()
            if key in own
        }
        top_k = max(own.get("top_k", 0), 0)
        return sampling | {"top_k": top_k, "eos_token_id": self._vocabulary.end_tokens()}

    def _pooling_files(self) -> dict[str, Callable[[], object]]:
        """As sentence-transformers has them. Like llama.cpp's server, they normalize the vector."""
        key = f"{self.architecture}.pooling_type"
        if "num_labels" in self.config or not (kind := self._metadata.get(key, 0)):
            return {}
        if kind not in _POOLING_MODES:
            raise self._metadata.unsupported(key, "onward runs no reranker from GGUF but RoBERTa's")
        modules = [{"type": f"sentence_transformers.{n}", "path": p} for n, p in _MODULES.items()]
        pooling = {"pooling_mode": _POOLING_MODES[PoolingType(kind)]}
        return {"modules.json": lambda: modules, "1_Pooling/config.json": lambda: pooling}
