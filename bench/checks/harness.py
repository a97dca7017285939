"""lm-eval scores the same tasks through onward and through transformers."""

import json
from pathlib import Path
from typing import Any

from engines.base import Setup

from checks.base import Verdict, equal, serving, tool

VERSION = "0.4.13"
TOLERANCE = 0.001
"""Of an answer's log-likelihood, with float32 on both sides."""

_QUIZ = Path(__file__).with_name("quiz.jsonl").resolve()
_PROMPT = "Question: {{question}}\nAnswer:"
_TASKS: dict[str, dict[str, Any]] = {
    "choose": {
        "output_type": "multiple_choice",
        "doc_to_choice": "choices",
        "doc_to_target": "answer",
        "metric_list": [{"metric": "acc"}, {"metric": "acc_norm"}],
    },
    "generate": {
        "output_type": "generate_until",
        "doc_to_target": "{{choices[answer]}}",
        "num_fewshot": 2,
        "generation_kwargs": {"until": ["\n", "."], "max_gen_toks": 12, "do_sample": False},
        "metric_list": [{"metric": "exact_match", "regexes_to_ignore": ["^ "]}],
    },
}


def check(setup: Setup, scratch: Path) -> list[Verdict]:
    program = tool(setup, "lm-eval", f"lm-eval[api,hf]=={VERSION}")
    data = {"dataset_path": "json", "dataset_kwargs": {"data_files": {"test": str(_QUIZ)}}}
    for name, task in _TASKS.items():
        definition = {"task": name, "test_split": "test", "doc_to_text": _PROMPT} | data | task
        (scratch / f"{name}.yaml").write_text(json.dumps(definition))

    def evaluate(backend: str, arguments: str) -> Path:
        setup.run(
            *(program, "run", "--model", backend, "--model_args", arguments, "--device", "cpu"),
            *("--include_path", scratch, "--tasks", ",".join(_TASKS), "--batch_size", "4"),
            *("--log_samples", "--output_path", scratch / backend),
            environment={"HF_DATASETS_CACHE": str(scratch), "HF_HUB_OFFLINE": "1"},
        )
        return scratch / backend

    model = setup.model.name
    theirs = evaluate("hf", f"pretrained={setup.checkpoint()},dtype=float32")
    with serving(setup, "--dtype", "float32") as url:
        ours = evaluate("local-completions", f"model={model},base_url={url}/v1/completions")
    return _compare(ours, theirs)


def _compare(*runs: Path) -> list[Verdict]:
    ours, theirs = map(_scores, runs)
    verdicts = [equal(name, ours[name], score) for name, score in theirs.items()]
    ours, theirs = (_responses(run, "choose") for run in runs)
    gap = max(abs(float(a[0]) - float(b[0])) for a, b in zip(ours, theirs, strict=True))
    verdicts.append(Verdict("Largest gap in log-likelihood", f"{gap:.6f}", 0, gap < TOLERANCE))
    same = sum(a[1] == b[1] for a, b in zip(ours, theirs, strict=True))
    verdicts.append(equal("Answers with the same is_greedy", same, len(theirs)))
    ours, theirs = (_responses(run, "generate") for run in runs)
    same = sum(a == b for a, b in zip(ours, theirs, strict=True))
    return [*verdicts, equal("Identical generations", same, len(theirs))]


def _scores(run: Path) -> Any:
    [path] = run.rglob("results_*.json")
    results = json.loads(path.read_text())["results"]
    metrics = [(task, entry["metric"]) for task in _TASKS for entry in _TASKS[task]["metric_list"]]
    return {f"{task}: {metric}": results[task][f"{metric},none"] for task, metric in metrics}


def _responses(run: Path, task: str) -> Any:
    [path] = run.rglob(f"samples_{task}_*.jsonl")
    samples = sorted(map(json.loads, path.read_text().splitlines()), key=lambda s: s["doc_id"])
    return [response for sample in samples for response in sample["filtered_resps"]]
