"""Times recommendations beside transformers' constrained beam search, and a catalogue's load.

docs/performance.md describes the method.
"""

import json
import subprocess
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from functools import partial
from http.client import HTTPConnection
from pathlib import Path
from statistics import mean
from tempfile import TemporaryDirectory
from time import perf_counter
from typing import Annotated, Any

import numpy as np
import psutil
import torch
from compare import DEFAULT_FOLDER, processor_name
from engines.base import Setup
from engines.onward_server import Onward
from entry import run_command
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForSeq2SeqLM
from typer import Option

from onward_protocol.errors import OnwardError
from onward_protocol.hub.model_files import ModelFiles

MODELS = ["HuggingFaceTB/SmolLM2-135M-Instruct", "google/flan-t5-small"]
FIRST_TOKEN, CODES, DEPTH = 1000, 256, 3
"""An item takes one of so many tokens at each level."""
CONCURRENCY = 8
_LOAD = """
import re, sys, time
from onward_worker.tasks.recommendation.catalogue import load_catalogue
start = time.perf_counter()
load_catalogue(sys.argv[1], 1 << 15)
peak = int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) * 1024
print(f"{time.perf_counter() - start:.1f} s, and its process peaks at {peak / 1e6:.0f} MB")
"""

Tokens = list[int]
Recommend = Callable[[Tokens], list[str]]


def recommendations(
    model: Annotated[list[str], Option(help="Repeat for more.")] = MODELS,
    beams: Annotated[int, Option(min=2, help="And items returned.")] = 128,
    history: Annotated[int, Option(min=2, help="Tokens in each prompt.")] = 512,
    items: Annotated[int, Option(min=1, max=CODES**DEPTH, help="In the catalogue.")] = 1_000_000,
    requests: Annotated[int, Option(min=1, help="For each of onward's rows.")] = 16,
    peer_requests: Annotated[int, Option(min=1, help="For transformers at its best.")] = 2,
    plain_requests: Annotated[int, Option(min=0, help="For a decoder's plain generate().")] = 0,
    dtype: Annotated[str, Option(help="onward's.")] = "auto",
    peer_dtype: Annotated[str, Option(help="bfloat16 needs hardware for it.")] = "float32",
    peers_dir: Annotated[Path, Option(help="Holds the server's log.")] = DEFAULT_FOLDER,
) -> None:
    """Time recommendations beside transformers' constrained beam search."""
    peers_dir.mkdir(parents=True, exist_ok=True)
    rng = np.random.default_rng(0)
    codes = np.unravel_index(rng.choice(CODES**DEPTH, items, replace=False), [CODES] * DEPTH)
    rows = (np.column_stack(codes) + FIRST_TOKEN + CODES * np.arange(DEPTH)).tolist()
    ids = {tuple(tokens): f"sku-{index}" for index, tokens in enumerate(rows)}

    def fresh(count: int) -> list[Tokens]:
        return (FIRST_TOKEN + rng.integers(CODES * DEPTH, size=(count, history))).tolist()

    with TemporaryDirectory() as folder:
        catalogue = Path(folder, "catalogue.jsonl")
        catalogue.write_text("\n".join(json.dumps({"id": ids[t], "tokens": t}) for t in ids))
        loading = subprocess.check_output([sys.executable, "-c", _LOAD, catalogue], text=True)
        print(f"On {processor_name()}, a catalogue of {items:,} items loads in {loading}")
        for name in model:
            print(f"| {name}, {beams} beams, {history} tokens | Requests a second |\n|---|--:|")
            prompts = fresh(max(requests, peer_requests))
            with _serve(Setup(peers_dir, ModelFiles(name)), dtype, catalogue, beams) as ask:
                ask(*fresh(1))
                ours, answers = _time("onward", ask, prompts)
                _time(f"onward, {CONCURRENCY} at a time", ask, fresh(requests), CONCURRENCY)
            peer = _Transformers(name, peer_dtype, ids, beams)
            peer.recommend(prompts[0][:2])
            theirs, expected = _time("transformers", peer.recommend, prompts[:peer_requests])
            if plain_requests and not peer.has_encoder:
                plain = partial(peer.recommend, read_once=False)
                _time("transformers, with a prefill for each beam", plain, fresh(plain_requests))
            same = mean(len({*a} & {*b}) / len(a) for a, b in zip(answers, expected, strict=False))
            print(f"| **onward / transformers** | **{ours / theirs:.1f}x** |")
            print(f"\n{same:.1%} of the items are the same.\n")


def _time(
    name: str, recommend: Recommend, prompts: list[Tokens], concurrency: int = 1
) -> tuple[float, list[list[str]]]:
    start = perf_counter()
    with ThreadPoolExecutor(concurrency) as pool:
        answers = list((pool.map if concurrency > 1 else map)(recommend, prompts))
    rate = len(prompts) / (perf_counter() - start)
    print(f"| {name} | {rate:.3g} |", flush=True)
    return rate, answers


class _Transformers:
    def __init__(self, name: str, dtype: str, ids: dict[tuple[int, ...], str], beams: int) -> None:
        self.has_encoder = AutoConfig.from_pretrained(name).is_encoder_decoder
        kind = AutoModelForSeq2SeqLM if self.has_encoder else AutoModelForCausalLM
        self._model, self._ids, self._beams = kind.from_pretrained(name, dtype=dtype), ids, beams
        self._allowed = defaultdict(set)
        for tokens in ids:
            for length, token in enumerate(tokens):
                self._allowed[tokens[:length]].add(token)

    @torch.inference_mode()
    def recommend(self, prompt: Tokens, read_once: bool = True) -> list[str]:
        """Left to itself, `generate` has a decoder read the whole prompt again for each beam."""
        inputs, extra = torch.tensor([prompt]), dict[str, Any]()
        start = 1 if self.has_encoder else len(prompt)
        if read_once and not self.has_encoder:
            extra["cache"] = cache = self._model.base_model(inputs[:, :-1]).cache
            cache.batch_repeat_interleave(self._beams)
        outputs = self._model.generate(
            inputs,
            attention_mask=torch.ones_like(inputs),
            do_sample=False,
            num_beams=self._beams,
            num_return_sequences=self._beams,
            max_new_tokens=DEPTH,
            prefix_allowed_tokens_fn=lambda _, row: [*self._allowed[tuple(row[start:].tolist())]],
            **extra,
        )
        return [self._ids[tuple(tokens)] for tokens in outputs[:, start:].tolist()]


@contextmanager
def _serve(setup: Setup, dtype: str, catalogue: Path, beams: int) -> Iterator[Recommend]:
    flags = ["--catalogue", str(catalogue)]
    with Onward(setup, dtype).start(flags, setup.folder / "onward.log") as running:
        sockets = psutil.Process(running.pid).net_connections()
        [port] = [socket.laddr.port for socket in sockets if socket.status == psutil.CONN_LISTEN]

        def recommend(prompt: Tokens) -> list[str]:
            with closing(HTTPConnection("127.0.0.1", port)) as connection:
                body = json.dumps({"prompt": prompt, "n": beams}).encode()
                headers = {"content-type": "application/json"}
                connection.request("POST", "/v1/recommendations", body, headers)
                reply = json.load(connection.getresponse())
            if "error" in reply:
                raise OnwardError(reply["error"]["message"])
            return [item["id"] for item in reply["data"]]

        yield recommend


if __name__ == "__main__":
    run_command(recommendations)
