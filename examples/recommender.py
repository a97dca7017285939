"""Trains a tiny recommender on generated shopping histories, serves it, and measures its recall.

An item is three tokens: its category, its brand and its variant. A history is its items' tokens
in a row, and the model is an ordinary Llama that learns to predict the next token.
"""

import json
import re
import subprocess
import sys
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import product
from pathlib import Path
from threading import Thread
from typing import Annotated
from urllib.request import Request, urlopen

import numpy as np
import torch
import typer
from transformers import LlamaConfig, LlamaForCausalLM

CATEGORIES, BRANDS, VARIANTS = 20, 10, 10
CODES = np.array(list(product(range(CATEGORIES), range(BRANDS), range(VARIANTS))))
TOKENS = CODES + np.array([0, CATEGORIES, CATEGORIES + BRANDS])
"""Of each item, whose id is its row."""
HISTORY, BATCH, SHOPPERS, HELD_OUT, TOP = 8, 64, 20_000, 500, 10


def main(
    folder: Annotated[Path, typer.Argument(help="Gets the model and the catalogue.")],
    steps: Annotated[int, typer.Option(min=1, help="Of training.")] = 1500,
) -> None:
    torch.manual_seed(0)
    held_out, training = np.split(make_histories(np.random.default_rng(0)), [HELD_OUT])
    train(training, steps).save_pretrained(folder)
    items = (json.dumps({"id": item, "tokens": t}) for item, t in enumerate(TOKENS.tolist()))
    (folder / "catalogue.jsonl").write_text("\n".join(items))

    popular = [item for item, _ in Counter(training.ravel().tolist()).most_common(TOP + HISTORY)]
    hits = Counter[str]()
    with serve(folder) as url:
        for *seen, bought in held_out.tolist():
            hits["most popular"] += bought in [item for item in popular if item not in seen][:TOP]
            hits["recommender"] += bought in recommend(url, seen)
    for name, count in hits.items():
        print(f"Recall at {TOP}, {name}: {count / HELD_OUT:.3f}")


def make_histories(rng: np.random.Generator) -> np.ndarray:
    """Shoppers favour a brand, often follow one category with a certain other, and buy no item
    twice. Otherwise they buy what is popular."""
    sequel = rng.permutation(CATEGORIES)

    def popular(count: int, size: tuple[int, int]) -> np.ndarray:
        odds = 1 / np.arange(1, count + 1)
        return rng.choice(count, size, p=odds / odds.sum())

    size = (2 * SHOPPERS, HISTORY)
    categories, variants = popular(CATEGORIES, size), popular(VARIANTS, size)
    for n in range(1, HISTORY):
        follows = rng.random(len(categories)) < 0.7
        categories[follows, n] = sequel[categories[follows, n - 1]]
    favourite = popular(BRANDS, (size[0], 1))
    brands = np.where(rng.random(size) < 0.8, favourite, popular(BRANDS, size))
    histories = (categories * BRANDS + brands) * VARIANTS + variants
    return np.array([row for row in histories if len(set(row)) == HISTORY][:SHOPPERS])


def train(histories: np.ndarray, steps: int) -> LlamaForCausalLM:
    config = LlamaConfig(
        vocab_size=CATEGORIES + BRANDS + VARIANTS,
        hidden_size=64,
        intermediate_size=128,
        num_hidden_layers=2,
        num_attention_heads=4,
        max_position_embeddings=TOKENS.shape[1] * HISTORY,
    )
    model = LlamaForCausalLM(config)
    optimizer = torch.optim.AdamW(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 5e-3, total_steps=steps)
    rows = torch.tensor(TOKENS[histories]).flatten(1)
    for step in range(steps):
        batch = rows[torch.randint(len(rows), [BATCH])]
        loss = model(batch, labels=batch).loss
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()
        if step % 250 == 0:
            print(f"Step {step}: loss {loss.item():.3f}", flush=True)
    return model


@contextmanager
def serve(folder: Path) -> Iterator[str]:
    """Runs `onward serve` on a free port, and gives its URL."""
    command = [Path(sys.executable).with_name("onward"), "serve", folder, "--port", "0"]
    command += ["--catalogue", folder / "catalogue.jsonl"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            for line in server.stderr:
                print(line, end="", flush=True)
                if ready := re.search(r"serving .+ at (\S+/v1) ", line):
                    break
            else:
                sys.exit("The server did not start.")
            Thread(target=server.stderr.read).start()  # A full pipe would stop the server.
            yield ready[1]
        finally:
            server.terminate()


def recommend(url: str, seen: list[int]) -> list[int]:
    body = {"prompt": TOKENS[seen].ravel().tolist(), "n": TOP, "exclude": seen}
    headers = {"Content-Type": "application/json"}
    with urlopen(Request(f"{url}/recommendations", json.dumps(body).encode(), headers)) as reply:
        return [item["id"] for item in json.load(reply)["data"]]


if __name__ == "__main__":
    typer.run(main)
