"""The table of scenarios."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from typing import Any

from embeddings import EMBEDDER
from engines.base import Setup

from scenario_suite import interfaces, peers
from scenario_suite.inputs import RANDOM, SMOL, STARCODER, Inputs, Load


@dataclass(frozen=True)
class Contender:
    name: str
    start: Callable[[Setup, list[str]], AbstractContextManager[interfaces.Run]]
    flags: str = ""
    is_cold: bool = False
    """Its time includes its start."""
    fields: tuple[str, ...] | None = None
    """If given, it leaves out the load's other fields, to show the speed without a feature."""

    def using(self, flags: str) -> "Contender":
        return replace(self, flags=flags)


HTTP = Contender("HTTP", interfaces.http)
LLM = Contender("LLM", interfaces.python)
WORKER = Contender("worker client", interfaces.worker, "--max-num-batched-tokens 1024")
BATCH = Contender("onward batch", interfaces.batch_command, is_cold=True)
GENERATE = Contender("onward generate", interfaces.generate_command, is_cold=True)
PLAIN = replace(HTTP, name="onward without it", fields=("max_tokens", "temperature", "ignore_eos"))

LLAMA_CPP = Contender("llama.cpp", peers.llama_cpp)
OPENVINO = Contender("OpenVINO", peers.openvino)
ONNX_RUNTIME = Contender("ONNX Runtime", peers.onnx_runtime)
TRANSFORMERS = Contender("transformers", peers.transformers)
VLLM = Contender("vLLM", peers.vllm)


@dataclass(frozen=True)
class Scenario:
    about: str
    sizes: tuple[int, int]
    load: Callable[[Inputs, int], Load]
    peers: tuple[Contender, ...]
    interfaces: tuple[Contender, ...] = (HTTP, LLM)
    limit: Contender | None = None
    """onward doing the same work without the feature."""
    model: str = SMOL
    work: Callable[[int], float] = float
    """In proportion to what a load of this size must compute."""


def greedy(tokens: int, **fields: Any) -> dict[str, Any]:
    return {"max_tokens": tokens, "temperature": 0, **fields}


def sampled(tokens: int, **fields: Any) -> dict[str, Any]:
    """Samples do not loop, so going on past the end flatters no drafter."""
    return {"max_tokens": tokens, "temperature": 1, "top_p": 1, "ignore_eos": True, **fields}


def late_turns(inputs: Inputs, tokens: int) -> Load:
    """Five more turns, each of 100 new tokens, after the rest is in the cache."""
    chat = inputs.chat(2 * (tokens // 100) - 1, 45)
    turns = [chat[: len(chat) - 2 * later] for later in (5, 4, 3, 2, 1, 0)]
    return Load(turns[1:], greedy(1), concurrency=1, earlier=Load(turns[:1], greedy(1)))


def smol_prefill(tokens: int) -> float:
    """Multiplications in matmuls and in attention."""
    return tokens * 106e6 + tokens**2 * 30 * 576


_FIELDS = {name: {"type": "string", "maxLength": 30} for name in ("title", "topic", "author")}
_FIELDS |= {name: {"type": "integer"} for name in ("year", "pages", "rating")}
_SCHEMA = {"type": "object", "properties": _FIELDS, "required": list(_FIELDS)}
_JSON = {"type": "json_schema", "json_schema": {"name": "summary", "schema": _SCHEMA}}
_PENALTIES = {"top_p": 0.9, "presence_penalty": 0.5, "frequency_penalty": 0.5}
_SMALL_CACHE = f"--max-model-len 512 --kv-cache-memory-bytes {1024 * 23040}"

SCENARIOS = {
    "streams": Scenario(
        "N streams at once, 10 tokens in and 12 out",
        (26, 256),
        lambda inputs, n: Load(inputs.texts(n, 10), sampled(12)),
        peers=(OPENVINO,),
    ),
    "long-prompt": Scenario(
        "First token after a prompt of N",
        (800, 8000),
        lambda inputs, n: Load([inputs.text(n)], greedy(1)),
        peers=(OPENVINO,),
        interfaces=(HTTP,),
        work=smol_prefill,
    ),
    "prompt-logprobs": Scenario(
        "Five logprobs at each of N prompt tokens",
        (150, 1500),
        lambda inputs, n: Load([inputs.token_ids(n)], greedy(1, echo=True, logprobs=5)),
        peers=(TRANSFORMERS,),
        interfaces=(HTTP,),
        limit=PLAIN,
        work=smol_prefill,
    ),
    "logits": Scenario(
        "Whole rows of logits at N positions",
        (100, 1000),
        lambda inputs, n: Load([inputs.token_ids(n)], {"all_positions": True}, task="logits"),
        peers=(TRANSFORMERS,),
        interfaces=(HTTP, LLM, WORKER),
        work=smol_prefill,
    ),
    "choices": Scenario(
        "`n` = N, 300 tokens in and 48 out",
        (2, 16),
        lambda inputs, n: Load([inputs.text(300)], sampled(48, n=n)),
        peers=(OPENVINO,),
        work=lambda n: 300 + 48 * n,
    ),
    "beams": Scenario(
        "4 beams, 100 tokens in and N out",
        (10, 100),
        lambda inputs, n: Load(
            [inputs.text(100)],
            {"max_tokens": n, "ignore_eos": True, "use_beam_search": True, "best_of": 4},
        ),
        peers=(OPENVINO,),
        work=lambda n: 10 + n,  # A step reads all weights, and the prompt takes about ten.
    ),
    "json": Scenario(
        "N replies at once under a JSON schema, 20 tokens in and 32 out",
        (3, 32),
        lambda inputs, n: Load(
            [inputs.chat(1, 20) for _ in range(n)],
            sampled(32, response_format=_JSON, ignore_eos=False),
        ),
        peers=(OPENVINO,),
        limit=PLAIN,
    ),
    "preemption": Scenario(
        "N streams, 20 tokens in and 80 out, in a cache of 1,024 tokens",
        (3, 30),
        lambda inputs, n: Load(inputs.texts(n, 20), sampled(80)),
        peers=(),  # OpenVINO's process ends when its cache is this small.
        interfaces=(HTTP.using(_SMALL_CACHE),),
        limit=PLAIN,
    ),
    "start-up": Scenario(
        "From starting a process to the end of a short reply to N tokens",
        (20, 200),
        lambda inputs, n: Load([inputs.chat(1, n)], greedy(16)),
        peers=(replace(LLAMA_CPP, is_cold=True),),
        interfaces=(GENERATE,),
        work=lambda n: 1,
    ),
    "late-turns": Scenario(
        "First tokens of five more turns in a chat of N tokens",
        (3200, 32000),
        late_turns,
        peers=(OPENVINO,),
        model=RANDOM,
    ),
    "vocabulary": Scenario(
        "N streams of 64 tokens from 150,000, with penalties and top-p",
        (3, 32),
        lambda inputs, n: Load(inputs.texts(n, 20), sampled(64, **_PENALTIES)),
        peers=(OPENVINO,),
        limit=PLAIN,
        model=RANDOM,
    ),
    "batch-file": Scenario(
        "N requests, 20 tokens in and 1 out; the command and the peer include their start",
        (1000, 10000),
        lambda inputs, n: Load(inputs.texts(n, 20), greedy(1)),
        peers=(replace(OPENVINO, is_cold=True),),
        interfaces=(BATCH, HTTP, LLM),
        model=RANDOM,
    ),
    "images": Scenario(
        "First token after N images of one tile",
        (1, 10),
        lambda inputs, n: Load([inputs.pictures(n)], greedy(1)),
        peers=(Contender("transformers", peers.transformers_vision),),
        interfaces=(HTTP,),
        model="HuggingFaceTB/SmolVLM-256M-Instruct",
    ),
    "embed-bulk": Scenario(
        "One call with N texts of 40 tokens",
        (40, 400),
        lambda inputs, n: Load([inputs.texts(n, 40)], task="embed"),
        peers=(ONNX_RUNTIME,),
        model=EMBEDDER,
    ),
    "embed-single": Scenario(
        "N texts of 14 tokens, one call after another",
        (30, 300),
        lambda inputs, n: Load([[t] for t in inputs.texts(n, 14)], concurrency=1, task="embed"),
        peers=(ONNX_RUNTIME,),
        model=EMBEDDER,
    ),
    "fallback": Scenario(
        "One stream of N tokens from a model that runs through transformers",
        (12, 120),
        lambda inputs, n: Load([inputs.text(20)], sampled(n)),
        peers=(LLAMA_CPP.using("--ctx-size 1024"), TRANSFORMERS),
        interfaces=(HTTP,),
        model=STARCODER,
    ),
}
