"""Adds sentence-transformers' files to a checkpoint."""

import json
from pathlib import Path


def write_json(path, content):
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps(content))


def add_modules(folder, *modules, transformer=None, whole=None):
    """Each module is the name of its class and its config."""
    folder, entries = Path(folder), [{"path": "", "type": "sentence_transformers.Transformer"}]
    for index, (kind, config) in enumerate(modules, start=1):
        entries.append({"path": f"{index}_{kind}", "type": f"sentence_transformers.models.{kind}"})
        write_json(folder / f"{index}_{kind}" / "config.json", config)
    write_json(folder / "modules.json", entries)
    write_json(folder / "sentence_bert_config.json", transformer or {})
    write_json(folder / "config_sentence_transformers.json", whole or {})
