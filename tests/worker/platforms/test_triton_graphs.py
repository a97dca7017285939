"""The Triton kernels, interpreted, under the graph executor."""

import contextlib
import dataclasses

import pytest
import torch
from torch.utils._pytree import tree_leaves

from onward_protocol.forward import PENDING
from onward_protocol.sampling import SAMPLE
from onward_worker.kernels import platforms
from onward_worker.kernels.dispatch import Operation
from tests.worker.batches import ints, load, make_batch, sampled
from tests.worker.platforms.test_graphs import assert_same

pytest.importorskip("triton")
pytestmark = [
    pytest.mark.triton,
    pytest.mark.skipif(torch.cuda.is_available(), reason="test_on_gpu.py has real graphs"),
]


class OperationGraph(list):
    """Torch cannot see an interpreted kernel, so this replays whole operations instead."""

    replays = 0

    def replay(self):
        OperationGraph.replays += 1
        for kernel, arguments, result in self:
            fresh = kernel(*arguments)
            for old, new in zip(tree_leaves(result), tree_leaves(fresh), strict=True):
                if old is not None:
                    old.copy_(new)


@contextlib.contextmanager
def capture(graph, pool):
    def call(operation, *arguments):
        graph.append((operation.kernel, arguments, operation.kernel(*arguments)))
        return graph[-1][-1]

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Operation, "__call__", call)
        yield


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.slow
def test_bucket_padding_gives_the_eager_result(toy, tiny_model, monkeypatch):
    [kernels] = [platform.kernels for platform in platforms.PLATFORMS if platform.name == "cuda"]
    platform = dataclasses.replace(platforms.detect("toy"), name="interpreted", kernels=kernels)
    monkeypatch.setattr(platforms, "PLATFORMS", [platform, *platforms.PLATFORMS])
    monkeypatch.setattr(toy, "ToyGraph", OperationGraph)
    monkeypatch.setattr(toy, "graph", capture)

    tables, settings = ints([[3, 1], [2, 0], [4, 0]]), {"temperature": 1, "num_logprobs": 2}
    prompts = make_batch([[5, 6], [7], [8]], [0] * 3, tables)
    drafts = make_batch([[PENDING, 9], [PENDING]], [3, 2], tables[:2])
    group = dataclasses.replace(sampled(drafts, **settings).sampling, targets=ints([SAMPLE] * 3))
    batches = [
        sampled(prompts, **settings),
        sampled(make_batch([[PENDING]] * 3, [2, 1, 1], tables), **settings),
        dataclasses.replace(drafts, sampling=group),
        sampled(make_batch([[PENDING]], [5], tables[:1]), **settings),
    ]
    options = {"dtype": "float32", "max_num_seqs": 4, "max_num_batched_tokens": 4}
    options |= {"max_model_len": 300, "kv_cache_memory_bytes": 1_000_000}
    eager = load(tiny_model, device="portable", **options)
    expected = [eager.run(batch) for batch in batches]
    graphs, OperationGraph.replays = load(tiny_model, device="interpreted", **options), 0
    for batch, output in zip(batches, expected, strict=True):
        assert_same(graphs.run(batch), output)
    assert OperationGraph.replays == 3
