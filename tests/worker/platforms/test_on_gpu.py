"""What only a real GPU can show about the step. Nothing here needs a network."""

import numpy as np
import pytest
import torch

from onward_protocol import OnwardError
from onward_protocol.control import Quantization
from onward_protocol.forward import PENDING
from tests.worker.batches import block_tables, load, make_batch, sampled
from tests.worker.platforms.test_speculating import generate

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")]

LENS = np.array([1, 31, 32, 300, *range(2, 18)])
TABLES = block_tables(LENS + 50)


def load_on_gpu(model, **options):
    defaults = {"kv_cache_memory_bytes": 50_000_000, "max_num_seqs": 32}
    return load(model, device="auto", load_format="dummy", **defaults | options)


def steps():
    """A prefill, then decode steps that shrink through the buckets."""
    yield sampled(make_batch([list(range(n)) for n in LENS], 0 * LENS, TABLES), num_logprobs=0)
    for step, count in enumerate(range(len(LENS), 0, -1)):
        batch = make_batch([[PENDING]] * count, LENS[:count] + step, TABLES[:count])
        yield sampled(batch, temperature=1, seed=np.arange(count), num_logprobs=0)


@pytest.mark.parametrize(
    ("options", "tolerance"),
    [
        ({"dtype": "float32"}, 1e-4),
        ({"deterministic": True}, 0),
        ({"dtype": "float32", "quantization": Quantization.INT4}, 1e-4),
        ({"deterministic": True, "quantization": Quantization.FP8}, 0),
    ],
)
def test_queued_graphs_equal_eager_steps(config_only, options, tolerance):
    graphs = load_on_gpu(config_only, **options)
    torch.cuda._sleep(1_000_000_000)  # The host gets as far ahead of the device as it may.
    outputs = [step.wait() for step in [graphs.launch(batch) for batch in steps()]]
    eager = load_on_gpu(config_only, enforce_eager=True, **options)
    for output, expected in zip(outputs, map(eager.run, steps()), strict=True):
        assert output.tokens.tolist() == expected.tokens.tolist()
        assert np.abs(output.logprobs.chosen - expected.logprobs.chosen).max() <= tolerance


@pytest.mark.parametrize("quantization", [None, Quantization.INT4])
def test_speculation_changes_no_token_when_deterministic(tmp_path, quantization):
    options = {"deterministic": True, "quantization": quantization}
    (plain, _), (auto, _), (fixed, stats) = (
        generate(tmp_path, draft_length=length, **options) for length in (0, None, 5)
    )
    assert plain == auto == fixed
    assert stats.accepted_tokens > 0


@pytest.mark.parametrize("quantization", [None, Quantization.INT4, Quantization.FP8])
def test_no_step_waits_for_the_stream(config_only, quantization):
    runner = load_on_gpu(config_only, quantization=quantization)
    torch.cuda.set_sync_debug_mode("error")
    try:
        launched = [runner.launch(batch) for batch in steps()]
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert all((step.wait().tokens >= 0).all() for step in launched)


def test_the_cache_fills_the_allowed_share(config_only):
    torch.cuda.empty_cache()
    free, total = torch.cuda.mem_get_info()
    options = {"kv_cache_memory_bytes": None, "max_num_seqs": 16384, "dtype": "float32"}
    runner = load_on_gpu(config_only, gpu_memory_utilization=4e9 / total, **options)
    for batch in steps():
        runner.run(batch)
    assert 3e9 < free - torch.cuda.mem_get_info()[0] < 4.4e9


def test_running_out_of_memory_is_explained(config_only):
    with pytest.raises(OnwardError, match="ran out of memory; lower"):
        load_on_gpu(config_only, max_num_seqs=1 << 20, max_num_batched_tokens=1 << 16)
