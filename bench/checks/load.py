"""guidellm and `onward bench` measure the same workload.

They run at once, against one server, so that whatever else the machine is doing slows both alike.
"""

import json
import time
from pathlib import Path

import httpx
from engines.base import Setup, spawn

from checks.base import ONWARD, ROOT, Verdict, equal, serving, tool
from onward_protocol.errors import OnwardError

VERSION = "0.8.1"
TOLERANCE = 0.1
REQUESTS, STREAMS, OUTPUT_TOKENS = 96, 4, 64


def check(setup: Setup, scratch: Path) -> list[Verdict]:
    program = tool(setup, "guidellm", f"guidellm=={VERSION}")
    prompts, ours, theirs = (scratch / name for name in ("in.jsonl", "ours.json", "theirs.json"))
    questions = (ROOT / "bench" / "questions.txt").read_text().splitlines()[:REQUESTS]
    # With replies of one length, requests move in convoys, whose phase skews the first token.
    rows = ({"prompt": f"{text} Answer in one short sentence."} for text in questions)
    prompts.write_text("\n".join(map(json.dumps, rows)))
    # With caching or drafts, one tool would gain from the other's requests.
    with serving(setup, "--no-enable-prefix-caching", "--speculate", "off") as url:
        fields = {"temperature": 0, "max_tokens": OUTPUT_TOKENS}
        backend = {"kind": "openai_http", "target": url, "extras": {"body": fields}}
        command = [
            *(str(program), "run", "--backend", json.dumps(backend), "--disable-progress"),
            *("--data", json.dumps({"kind": "json_file", "path": str(prompts)})),
            *("--profile", f"kind=concurrent,streams={STREAMS}"),
            *("--constraint", f"kind=max_requests,count={REQUESTS}"),
            *("--output", json.dumps({"kind": "json", "path": str(theirs)})),
        ]
        log = setup.folder / "guidellm.log"
        environment = {"HF_DATASETS_CACHE": str(scratch), "HF_HUB_OFFLINE": "1"}
        with spawn(command, environment, log) as guidellm:
            while guidellm.poll() is None and not _has_had_requests(url):
                time.sleep(0.2)
            setup.run(
                *(ONWARD, "bench", "--base-url", url, "--dataset-path", prompts),
                *(f"--num-prompts={REQUESTS}", f"--max-concurrency={STREAMS}"),
                *(f"--output-len={OUTPUT_TOKENS}", "--result-filename", ours),
            )
            if guidellm.wait():
                raise OnwardError(f"guidellm failed; see {log}")
    return _compare(ours, theirs)


def _has_had_requests(url: str) -> bool:
    lines = httpx.get(f"{url}/metrics", trust_env=False).text.splitlines()
    return any(s.startswith("vllm:prompt_tokens_total") and float(s.split()[-1]) for s in lines)


def _compare(our_file: Path, their_file: Path) -> list[Verdict]:
    ours = json.loads(our_file.read_text())
    theirs = json.loads(their_file.read_text())["benchmarks"][0]["metrics"]

    def mean(name: str) -> float:
        return float(theirs[name]["successful"]["mean"])

    def total(name: str) -> int:
        return int(theirs[name]["successful"]["total_sum"])

    def near(name: str, a: float, b: float) -> Verdict:
        return Verdict(name, f"{a:.1f}", f"{b:.1f}", abs(a / b - 1) < TOLERANCE)

    return [
        equal("Completed requests", ours["completed"], theirs["request_totals"]["successful"]),
        equal("Input tokens", ours["total_input_tokens"], total("prompt_token_count")),
        equal("Output tokens", ours["total_output_tokens"], total("output_token_count")),
        near("Output tokens/s", ours["output_throughput"], mean("output_tokens_per_second")),
        near("First token, ms", ours["ttft_ms"]["mean"], mean("time_to_first_token_ms")),
        # guidellm's time between tokens is what `onward bench` calls time per output token.
        near("Each later token, ms", ours["tpot_ms"]["mean"], mean("inter_token_latency_ms")),
        near("Latency, ms", ours["e2el_ms"]["mean"], 1000 * mean("request_latency")),
    ]
