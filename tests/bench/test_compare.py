"""The rules that keep the comparison fair. Running it is a benchmark, not a test."""

from importlib import import_module
from pathlib import Path

import pytest
from tokenizers import Tokenizer

from onward_protocol.errors import OnwardError
from onward_protocol.hub.model_files import ModelFiles


@pytest.fixture
def compare(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "bench")
    return import_module("compare")


@pytest.mark.slow
def test_prompts_are_fresh_repeatable_and_of_the_stated_length(compare):
    files = ModelFiles("HuggingFaceTB/SmolLM2-135M-Instruct")
    tokenizer = Tokenizer.from_file(str(files.require("tokenizer.json")))
    workloads = list(compare.WORKLOADS.values())
    dealt = compare.deal_prompts(workloads, tokenizer, 5, 0)
    assert dealt == compare.deal_prompts(workloads, tokenizer, 5, 0)
    openings = []
    for name, length in {"single": 20, "batch": 55, "prefill": 1020, "long": 3970}.items():
        prompts = [tokenizer.encode(prompt).ids for repeat in dealt[name] for prompt in repeat]
        assert sum(map(len, prompts)) / len(prompts) == pytest.approx(length, abs=4)
        openings += [tuple(prompt[:8]) for prompt in prompts]
    assert len(set(openings)) == len(openings)
    with pytest.raises(OnwardError, match="fresh text"):
        compare.deal_prompts(workloads, tokenizer, 6, 0)


def test_the_ratio_is_to_the_fastest_peer_of_a_kind_and_needs_them_all(compare):
    def result(**speeds):
        score = import_module("measurement").Score
        return compare.Result({w: score(s, [s], 10**9, 2, [], []) for w, s in speeds.items()})

    results = {
        "onward": result(single=90, batch=400),
        "llama.cpp-f16": result(single=60, batch=100),
        "vllm-bfloat16": result(single=45),
        "openvino-int8": result(single=120, batch=200),
    }
    assert compare.markdown_table(results, ["single", "batch"]).splitlines()[4:] == [
        "| vllm-bfloat16 | 45.0 | failed | 2.0 s |  |",
        "| openvino-int8 | 120.0 | 200.0 | 2.0 s | 1.00 GB |",
        "| **onward / fastest unquantized peer** | **1.50x** |  |  |  |",
        "| **onward / fastest quantized peer** | **0.75x** | **2.00x** |  |  |",
    ]
