"""Finds the faults of a model's tokenizer files before any weights are fetched."""

import json
import re
from typing import Any

from onward_protocol.errors import OnwardError
from onward_protocol.model_files import ModelFiles, read_json

_SETTINGS = ("tokenizer_config.json", "generation_config.json")
_OTHER_SETTINGS = ("special_tokens_map.json", "added_tokens.json", "chat_template.json")
_MOST_SPARE_TOKENS = 32
_MARKER = re.compile(r"<.+>|\[.+\]")


def check_tokenizer(files: ModelFiles, embeddings: int, *, needed: bool) -> None:
    """A model that can do with token ids alone does not need one, nor one that fits."""
    path = files.require("tokenizer.json") if needed else files.find("tokenizer.json")
    if path is None:
        return
    definition = read_json(path)
    found = [*map(files.find, _SETTINGS), *map(files.on_disk, _OTHER_SETTINGS)]
    settings = {file.name: read_json(file) for file in found if file}
    config = settings.get("tokenizer_config.json", {})
    template = files.on_disk("chat_template.jinja")
    try:
        ordinary, added = _tokens(definition, config)
    except (LookupError, TypeError, ValueError, AttributeError):
        raise OnwardError(f"{path} does not hold a tokenizer's vocabulary") from None

    # Some have a few control tokens past the embeddings that nothing writes, as Gemma 3 has.
    uses = [config.get(key) for key in ("chat_template", "bos_token", "eos_token", "unk_token")]
    uses += [definition.get("post_processor"), settings.get("chat_template.json")]
    written = json.dumps(uses, ensure_ascii=False)
    written += template.read_text("utf-8", "replace") if template else ""
    excess = {token for token in (*ordinary, *added) if token >= embeddings}
    spare = {
        token
        for token in excess & added.keys()
        if (added[token].get("special") or _MARKER.fullmatch(added[token]["content"]))
        and added[token]["content"] not in written
    }
    if needed and (excess != spare or len(spare) > _MOST_SPARE_TOKENS):
        raise OnwardError(
            f"the tokenizer of model {files.name} has {max(excess) + 1} tokens, but the model has "
            f"only {embeddings} embeddings (vocab_size): use the model's own tokenizer, or resize "
            "the embeddings"
        )


def _tokens(
    definition: dict[str, Any], config: dict[str, Any]
) -> tuple[list[int], dict[int, dict[str, Any]]]:
    """The ids of the ordinary tokens, and the added ones by id."""
    vocabulary = definition["model"]["vocab"]
    ids = vocabulary.values() if isinstance(vocabulary, dict) else range(len(vocabulary))
    added = [*(config.get("added_tokens_decoder") or {}).items()]
    added += [(token["id"], token) for token in definition.get("added_tokens") or ()]
    return list(map(int, ids)), {int(n): t | {"content": str(t["content"])} for n, t in added}
