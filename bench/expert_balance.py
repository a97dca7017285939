"""The busiest rank's share of the experts' load on narrow text, with and without balancing.

A server reads Python source while it balances, and is then measured on source that it has not
seen. Its counts by expert give what the fixed placement would have had on those same tokens.

Usage: python bench/expert_balance.py [--ranks 4] [--redundant 4]
"""

import argparse
import inspect
import re
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from threading import Thread
from typing import Any

import httpx
import numpy as np
from prometheus_client.parser import text_string_to_metric_families

from onward_protocol.parallel import Rank

_PROMPT_CHARACTERS = 1000
_STEP_TOKENS = 32
"""A layer takes a few steps to move, so small steps settle the placement on little text."""


@contextmanager
def serving(model: str, *flags: object) -> Iterator[httpx.Client]:
    command = [Path(sys.executable).with_name("onward"), "serve", model, "--port", 0, *flags]
    with subprocess.Popen(list(map(str, command)), stderr=subprocess.PIPE, text=True) as server:
        assert server.stderr is not None
        try:
            for line in server.stderr:
                if match := re.search(r"serving .+ at (\S+)/v1 ", line):
                    break
            else:
                sys.exit(line)
            Thread(target=server.stderr.read, daemon=True).start()
            with httpx.Client(base_url=match[1], timeout=None, trust_env=False) as client:
                yield client
        finally:
            server.terminate()


def read(client: httpx.Client, model: str, text: str) -> dict[str, Any]:
    """Returns the counters afterwards. Scoring sends every token through the last layer too."""
    for start in range(0, len(text), _PROMPT_CHARACTERS):
        prompt = text[start : start + _PROMPT_CHARACTERS]
        request = {"model": model, "prompt": prompt, "max_tokens": 0, "echo": True, "logprobs": 0}
        client.post("/v1/completions", json=request).raise_for_status()
    families = text_string_to_metric_families(client.get("/metrics").text)
    samples = {family.name: family.samples for family in families}
    counters = {"moves": sum(sample.value for sample in samples["onward:expert_moves"])}
    for label, name in (("expert", "onward:expert_tokens"), ("rank", "onward:expert_rank_tokens")):
        cells = {(int(s.labels["layer"]), int(s.labels[label])): s.value for s in samples[name]}
        counters[label] = np.array([cells[key] for key in sorted(cells)]).reshape(
            -1, max(cells)[1] + 1
        )
    return counters


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="ibm-granite/granite-3.1-1b-a400m-instruct")
    parser.add_argument("--ranks", type=int, default=4)
    parser.add_argument("--redundant", type=int, default=4)
    parser.add_argument("--characters", type=int, default=30_000, help="to balance on")
    options = parser.parse_args()
    text, seen = inspect.getsource(argparse)[3000:], options.characters
    with serving(
        options.model,
        *("--tensor-parallel-size", options.ranks, "--enable-expert-parallel", "--enable-eplb"),
        *("--num-redundant-experts", options.redundant, "--speculate", "off"),
        *("--max-num-batched-tokens", _STEP_TOKENS, "--max-model-len", 2048),
    ) as client:
        before = read(client, options.model, text[:seen])
        after = read(client, options.model, text[seen : seen + seen // 4])

    by_expert = after["expert"] - before["expert"]
    starts = Rank(tensor_size=options.ranks).expert_bounds(by_expert.shape[1])[:-1]
    loads = {
        "Fixed": np.add.reduceat(by_expert, starts, axis=1),
        "Balanced": after["rank"] - before["rank"],
    }
    print(f"{by_expert[0].sum():,.0f} choices a layer; {after['moves']:.0f} experts moved\n")
    print("|Placement|Busiest rank's share, mean of layers|In the worst layer|\n|---|---|---|")
    for name, load in loads.items():
        shares = load.max(1) / load.sum(1)
        print(f"|{name}|{shares.mean():.1%}|{shares.max():.1%}|")
    print(f"|Even|{1 / options.ranks:.1%}|{1 / options.ranks:.1%}|")


if __name__ == "__main__":
    main()
