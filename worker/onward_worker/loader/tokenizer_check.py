"""Finds the faults of a model's tokenizer files before any weights are fetched."""

import codecs
import json
import re
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, Field, RootModel, ValidationError

from onward_protocol.errors import OnwardError
from onward_protocol.hub.model_files import ModelFiles, first_fault, read_json

_TEMPLATES = ("chat_template.jinja", "chat_template.json")
_MAX_SPARE_TOKENS = 32
_MARKER = re.compile(r"<.+>|\[.+\]")

_Content = TypeVar("_Content", bound=BaseModel)


class _AddedToken(BaseModel):
    id: int = 0
    content: str
    special: bool = False


class _TokenizerModel(BaseModel):
    vocab: dict[str, int] | list[tuple[str, float]] = Field(union_mode="left_to_right")


class _TokenizerFile(BaseModel):
    """Of tokenizer.json. Leaving out its merges saves most of the time."""

    model: _TokenizerModel
    added_tokens: list[_AddedToken] = []
    post_processor: Any = None


class _TokenizerConfig(BaseModel, extra="allow"):
    added_tokens_decoder: dict[int, _AddedToken] | None = None


def check_tokenizer(files: ModelFiles, embeddings: int, *, needed: bool) -> None:
    """A model that can do with token ids alone does not need one, nor one that fits."""
    path = files.require("tokenizer.json") if needed else files.find("tokenizer.json")
    if path is None:
        return
    definition, config = _read(_TokenizerFile, path), _TokenizerConfig()
    if path := files.find("tokenizer_config.json"):
        config = _read(_TokenizerConfig, path)
    for path in (files.find("generation_config.json"), files.on_disk("special_tokens_map.json")):
        if path:
            read_json(path)
    listed = config.added_tokens_decoder
    if (path := files.on_disk("added_tokens.json")) and listed is None:  # Else it is not read.
        older = _read(RootModel[dict[str, int]], path).root
        listed = {number: _AddedToken(content=text) for text, number in older.items()}
    templates = [p.read_text("utf-8", "replace") for p in map(files.on_disk, _TEMPLATES) if p]

    vocabulary = definition.model.vocab
    ordinary = vocabulary.values() if isinstance(vocabulary, dict) else range(len(vocabulary))
    added = (listed or {}) | {t.id: t for t in definition.added_tokens}
    excess = {token for token in (*ordinary, *added) if token >= embeddings}

    # Some have a few control tokens past the embeddings that nothing writes, as Gemma 3 has.
    uses = [getattr(config, name, None) for name in ("chat_template", "bos_token", "eos_token")]
    written = json.dumps([uses, templates, definition.post_processor], ensure_ascii=False)
    spare = {
        number
        for number, token in added.items()
        if number in excess
        and (token.special or _MARKER.fullmatch(token.content))
        and token.content not in written
    }
    if needed and (excess != spare or len(spare) > _MAX_SPARE_TOKENS):
        raise OnwardError(
            f"the tokenizer of model {files.name} has {max(excess) + 1} tokens, but the model has "
            f"only {embeddings} embeddings (vocab_size): use the model's own tokenizer, or resize "
            "the embeddings"
        )


def _read(kind: type[_Content], path: Path) -> _Content:
    try:
        return kind.model_validate_json(path.read_bytes().removeprefix(codecs.BOM_UTF8))
    except ValidationError as error:
        place, reason = first_fault(error, "the file")
        raise OnwardError(f"cannot read the tokenizer from {path}: {place}: {reason}") from None
