"""Runs in the peers' environment: answers each line of work with a line of results.

Arguments: `sentence-transformers` and a model's name, or `onnxruntime`, an ONNX file, its
tokenizer.json and the longest text in tokens.
"""

import json
import os
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from time import perf_counter
from typing import Any

import numpy as np

BATCH_SIZES = (1, 2, 4, 8, 16, 32, 64)
Embed = Callable[[list[str], int], Any]


def sentence_transformers(name: str) -> dict[str, Embed]:
    from sentence_transformers import SentenceTransformer

    model = SentenceTransformer(name, device="cpu")  # It sorts texts by length itself.
    return {"float32": lambda texts, size: model.encode(texts, batch_size=size)}


def onnxruntime(path: str, tokenizer_path: str, longest: str) -> dict[str, Embed]:
    """The graph as exported, and as ONNX Runtime's optimizer for transformers rewrites it."""
    import onnxruntime as runtime
    from onnxruntime.transformers.optimizer import optimize_model
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(tokenizer_path)
    tokenizer.no_padding()
    tokenizer.enable_truncation(int(longest))
    options = runtime.SessionOptions()
    options.graph_optimization_level = runtime.GraphOptimizationLevel.ORT_ENABLE_ALL
    options.intra_op_num_threads = len(os.sched_getaffinity(0))

    def embed(session: Any, texts: list[str], size: int) -> Any:
        ids = [encoding.ids for encoding in tokenizer.encode_batch_fast(texts)]
        order, parts = np.argsort([len(row) for row in ids]), []
        for start in range(0, len(ids), size):
            rows = [ids[index] for index in order[start : start + size]]
            mask = np.arange(len(rows[-1])) < np.array([[len(row)] for row in rows])
            tokens = np.zeros(mask.shape, np.int64)
            tokens[mask] = np.concatenate(rows)
            inputs = {"input_ids": tokens, "attention_mask": mask.astype(np.int64)}
            hidden = session.run(None, inputs | {"token_type_ids": np.zeros_like(tokens)})[0]
            parts.append((mask[:, None].astype(np.float32) @ hidden)[:, 0])
        sums = np.concatenate(parts)[np.argsort(order)]
        return sums / np.linalg.norm(sums, axis=1, keepdims=True)

    with TemporaryDirectory() as folder:
        optimize_model(path, "bert").save_model_to_file(fused := str(Path(folder, "fused.onnx")))
        graphs = {"exported graph": path, "fused graph": fused}
        return {n: partial(embed, runtime.InferenceSession(g, options)) for n, g in graphs.items()}


def timed(embed: Embed, size: int, calls: list[list[str]]) -> tuple[float, Any]:
    start = perf_counter()
    vectors = [embed(texts, size) for texts in calls]
    return perf_counter() - start, np.concatenate(vectors).tolist()


def main() -> None:
    peer, *arguments = sys.argv[1:]
    variants = (onnxruntime if peer == "onnxruntime" else sentence_transformers)(*arguments)
    for line in sys.stdin:
        match json.loads(line):
            case ["tune", calls]:
                sizes = [size for size in BATCH_SIZES if size <= len(calls[0])]
                for embed in variants.values():
                    timed(embed, sizes[-1], calls)
                settings = [(name, size) for name in variants for size in sizes]
                best = min(settings, key=lambda s: timed(variants[s[0]], s[1], calls)[0])
                answer: Any = f"{best[0]}, batches of {best[1]}"
            case ["time", calls]:
                answer = timed(variants[best[0]], best[1], calls)
            case ["run", calls]:  # The caller keeps the time, so the vectors stay here.
                answer = [len(variants[best[0]](texts, best[1])) for texts in calls]
            case ["score", name, pairs]:
                from sentence_transformers import CrossEncoder

                answer = CrossEncoder(name, device="cpu").predict(pairs).tolist()
        print(json.dumps(answer), flush=True)


if __name__ == "__main__":
    main()
