"""A hybrid model on an accelerator, whose graphs must serve states with any lag."""

import numpy as np
import pytest

from onward_protocol.control import WorkerConfig
from onward_worker.tasks.loading import load_runner
from tests.worker.hybrid import save_tiny_hybrid
from tests.worker.test_hybrid_serving import Served, request, text


@pytest.mark.parametrize("drafts", [0, 3])
def test_graphs_give_the_answers_of_the_cpu_kernels(toy, tmp_path, drafts):
    model = save_tiny_hybrid(tmp_path, vocab_size=330)
    options = {"dtype": "float32", "max_num_seqs": 4, "max_num_batched_tokens": 48}
    options |= {"max_model_len": 128, "kv_cache_memory_bytes": 8_000_000}
    # Logits processors make a state lag. These make the text repeat, so that drafts are found.
    few = {"bias_tokens": np.int32([300, 301]), "biases": np.float32([9, 9])}
    kinds = [(70, {}), (70, few), (1, few), (5, {})]
    requests = [request(i, text(0, n), 12 - i, **kind) for i, (n, kind) in enumerate(kinds)]

    def serve(**choices):
        served = Served(load_runner(WorkerConfig(model, "", **options, **choices)))
        assert served.run(*requests) == 64
        return np.concatenate(list(served.rows.values())), served.scheduler.stats()

    rows, stats = serve(device="toy", draft_length=drafts)
    np.testing.assert_allclose(rows, serve(device="cpu", draft_length=0)[0], rtol=0, atol=1e-4)
    assert "replay" in (entry[0] for entry in toy.log)
    assert not drafts or 0 < stats.accepted_tokens < stats.drafted_tokens
