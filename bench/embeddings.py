"""Times embeddings beside sentence-transformers and ONNX Runtime, and checks that they agree.

docs/performance.md describes the method.
"""

import base64
import json
import random
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from http.client import HTTPConnection
from pathlib import Path
from statistics import median
from time import perf_counter, sleep
from typing import Annotated, Any

import numpy as np
import psutil
from compare import DEFAULT_FOLDER, processor_name
from engines.base import HUGE_PAGES, Setup, spawn
from engines.onward_server import Onward
from entry import run_command
from typer import Option
from workloads import read_paragraphs

from onward_protocol.errors import OnwardError
from onward_protocol.hub.model_files import ModelFiles

EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
ONNX_EXPORT = "Xenova/all-MiniLM-L6-v2"
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
LONGEST = 256
PACKAGES = ("torch==2.13.0", "sentence-transformers==6.3.0", "onnxruntime==1.32.0", "onnx")
MIN_COSINE = 0.9999
MAX_SCORE_ERROR = 0.05
"""Of logits that span about 20."""
_SETTLE_SECONDS = 0.5
"""For the last engine's threads to stop spinning."""

Calls = list[list[str]]
"""Made one after another."""
Ask = Callable[..., Any]


def embeddings(
    texts: Annotated[int, Option(min=1, help="In each repeat of the bulk workload.")] = 240,
    questions: Annotated[int, Option(min=1, help="In each repeat of the single workload.")] = 30,
    repeats: Annotated[int, Option(min=1, help="The figure is their median.")] = 3,
    seed: Annotated[int, Option(help="Chooses the texts.")] = 0,
    peers_dir: Annotated[Path, Option(help="Holds the peers and the logs.")] = DEFAULT_FOLDER,
) -> None:
    """Time embeddings beside sentence-transformers and ONNX Runtime."""
    setup = Setup(peers_dir.resolve(), ModelFiles(EMBEDDER))
    setup.folder.mkdir(parents=True, exist_ok=True)
    workloads = _deal(texts, questions, repeats + 1, random.Random(seed))
    export = ModelFiles(ONNX_EXPORT).require("onnx/model.onnx")
    tokenizer = setup.model.require("tokenizer.json")
    arguments = {"sentence-transformers": [EMBEDDER], "onnxruntime": [export, tokenizer, LONGEST]}
    with ExitStack() as stack:
        peers = {n: stack.enter_context(_peer(setup, n, a)) for n, a in arguments.items()}
        post = stack.enter_context(_serve(setup))
        print(f"{EMBEDDER} on {processor_name()}. Texts a second, median of {repeats}.")
        cosine = min(_compare(name, rounds, post, peers) for name, rounds in workloads.items())
        [documents], [[query], *_] = workloads["bulk"][0], workloads["single"][0]
        expected = peers["sentence-transformers"](
            "score", RERANKER, [(query, d) for d in documents]
        )
    with _serve(Setup(setup.folder, ModelFiles(RERANKER))) as post:
        results = post("rerank", query=query, documents=documents)["results"]
    error = max(abs(r["relevance_score"] - expected[r["index"]]) for r in results)
    print(f"\n{RERANKER}: the largest difference from sentence-transformers' score is {error:.4f}")
    if cosine < MIN_COSINE or error > MAX_SCORE_ERROR:
        raise OnwardError("the engines disagree")


def _compare(workload: str, rounds: list[Calls], post: Ask, peers: dict[str, Ask]) -> float:
    """Engines take turns in each repeat. Returns the least cosine with sentence-transformers."""

    def time_onward(_: str, calls: Calls) -> tuple[float, Any]:
        start = perf_counter()
        replies = [post("embeddings", input=texts, encoding_format="base64") for texts in calls]
        encoded = (entry["embedding"] for reply in replies for entry in reply["data"])
        vectors = [np.frombuffer(base64.b64decode(text), "<f4") for text in encoded]
        return perf_counter() - start, vectors

    warm_up, *repeats = rounds
    time_onward("time", warm_up)
    settings = {name: ask("tune", warm_up) for name, ask in peers.items()}
    engines = {"onward": time_onward, **peers}
    speeds: dict[str, list[float]] = {name: [] for name in engines}
    vectors: dict[str, list[Any]] = {name: [] for name in engines}
    for calls in repeats:
        for name, ask in engines.items():
            sleep(_SETTLE_SECONDS)
            seconds, rows = ask("time", calls)
            speeds[name].append(len(rows) / seconds)
            vectors[name] += rows
    reference = np.array(vectors["sentence-transformers"])
    cosines = {name: float((rows * reference).sum(1).min()) for name, rows in vectors.items()}
    print(f"\n| Engine | {workload} | Least cosine | Settings |\n| --- | ---: | ---: | --- |")
    for name, figures in speeds.items():
        own = settings.get(name, "defaults, through HTTP")
        print(f"| {name} | {median(figures):.1f} | {cosines[name]:.6f} | {own} |")
    ratio = median(speeds["onward"]) / max(median(speeds[name]) for name in peers)
    print(f"| **onward / faster peer** | **{ratio:.2f}x** | | |")
    return min(cosines.values())


def _deal(texts: int, questions: int, rounds: int, rng: random.Random) -> dict[str, list[Calls]]:
    """No text comes twice. In bulk they are sentences, paragraphs, and runs of paragraphs."""
    paragraphs, pieces = read_paragraphs(), []
    rng.shuffle(paragraphs)
    while paragraphs:
        if count := rng.choice((0, 0, 1, 1, 3)):
            pieces.append(" ".join(paragraphs[-count:]))
            del paragraphs[-count:]
        else:
            pieces += re.split(r"(?<=[a-z]{2}\.) ", paragraphs.pop())
    pieces = list(dict.fromkeys(pieces))
    lines = Path(__file__).with_name("questions.txt").read_text().splitlines()
    if rounds * texts > len(pieces) or rounds * questions > len(lines):
        raise OnwardError(f"there are only {len(pieces)} fresh texts and {len(lines)} questions")
    pieces, lines = rng.sample(pieces, rounds * texts), rng.sample(lines, rounds * questions)
    return {
        "bulk": [[pieces[i::rounds]] for i in range(rounds)],
        "single": [[[line] for line in lines[i::rounds]] for i in range(rounds)],
    }


@contextmanager
def _peer(setup: Setup, name: str, arguments: list[Any]) -> Iterator[Ask]:
    def install(folder: Path) -> None:
        setup.run(sys.executable, "-m", "venv", folder)
        setup.run(folder / "bin" / "pip", "install", *PACKAGES)

    python = setup.installed("sentence-transformers", install) / "bin" / "python"
    driver, log = Path(__file__).parent / "engines" / "embedding_driver.py", f"{name}.log"
    command = list(map(str, [python, "-P", driver, name, *arguments]))
    with spawn(command, HUGE_PAGES, setup.folder / log, piped=True) as process:

        def ask(*work: Any) -> Any:
            print(json.dumps(work), file=process.stdin, flush=True)
            if not (line := process.stdout and process.stdout.readline()):
                raise OnwardError(f"{name} ended; see {setup.folder / log}")
            return json.loads(line)

        yield ask


@contextmanager
def _serve(setup: Setup) -> Iterator[Ask]:
    with Onward(setup, "auto").start([], setup.folder / "onward.log") as running:
        sockets = psutil.Process(running.pid).net_connections()
        [port] = [socket.laddr.port for socket in sockets if socket.status == psutil.CONN_LISTEN]

        def post(path: str, **fields: Any) -> Any:
            # A connection each: one kept open would time out while the peers are tuned.
            with closing(HTTPConnection("127.0.0.1", port)) as connection:
                body = json.dumps(fields | {"truncate_prompt_tokens": -1}).encode()
                connection.request(
                    "POST", f"/v1/{path}", body, {"content-type": "application/json"}
                )
                reply = json.load(connection.getresponse())
            if "error" in reply:
                raise OnwardError(reply["error"]["message"])
            return reply

        yield post


if __name__ == "__main__":
    run_command(embeddings)
