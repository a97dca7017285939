"""What the worker does on any accelerator: sizing, transfers, overlap and running out of memory."""

import dataclasses
import gc
from collections import deque
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from onward_protocol import OnwardError
from onward_protocol.control import WorkerConfig
from onward_protocol.forward import PENDING
from onward_worker import service
from onward_worker.kernels import ops, platforms
from onward_worker.loader import sizing
from onward_worker.runner.buffers import StagedBuffer
from tests.worker.batches import block_tables, load, make_batch, sampled

OPTIONS = {"device": "toy", "max_num_seqs": 256, "max_num_batched_tokens": 4, "dtype": "float32"}
BLOCK_BYTES = 2 * 2 * 32 * 2 * 16 * 4
GRAPHS = 3


def decode(lens):
    batch = make_batch([[PENDING]] * len(lens), lens, block_tables([n + 1 for n in lens]))
    return sampled(batch, temperature=1, top_p=0.5, num_logprobs=2)


@pytest.mark.parametrize(
    ("options", "others", "allowed", "graphs"),
    [
        ({}, 0, 90e6, GRAPHS),
        ({"gpu_memory_utilization": 0.4}, 0, 40e6, GRAPHS),
        ({"gpu_memory_utilization": 0.4}, 45e6, 40e6, GRAPHS),
        ({}, 50e6, 48.5e6, GRAPHS),
        ({"enforce_eager": True}, 0, 90e6, 0),
    ],
)
def test_the_cache_gets_what_the_peak_leaves(
    toy, tiny_model, monkeypatch, options, others, allowed, graphs
):
    gc.collect()  # Other tests' graphs.
    monkeypatch.setattr(toy, "used_by_others", others)
    limits = load(tiny_model, **OPTIONS | options).limits
    assert limits.num_blocks == (allowed - toy.STEP_BYTES - graphs * toy.GRAPH_BYTES) // BLOCK_BYTES
    assert limits.resident_blocks == limits.num_blocks - 1


def test_too_small_a_share_is_explained(toy, tiny_model):
    with pytest.raises(OnwardError, match=r"too little memory: .*--gpu-memory-utilization"):
        load(tiny_model, **OPTIONS, gpu_memory_utilization=0.1)


def exhausted(*_):
    raise torch.OutOfMemoryError("Tried to allocate 2.00 GiB.\nSee the documentation.")


def test_running_out_of_memory_at_the_start_is_one_line(toy, tiny_model, monkeypatch):
    monkeypatch.setattr(ops.sample, "portable", exhausted)
    with pytest.raises(OnwardError, match=r"^the worker ran out of memory; lower .*utilization$"):
        load(tiny_model, **OPTIONS)


@pytest.mark.parametrize("allocate", [torch.empty, np.empty, bytearray])
def test_the_hosts_allocators_are_recognized_when_they_refuse(allocate):
    with pytest.raises((RuntimeError, MemoryError)) as caught:
        allocate(2**58)
    assert sizing.is_out_of_memory(caught.value)
    assert not sizing.is_out_of_memory(RuntimeError("shapes differ"))


@pytest.mark.parametrize(("wanted", "expected"), [(None, 100_000), (5000, 5000)])
def test_a_vast_context_is_capped_before_anything_is_built(toy, wanted, expected):
    gc.collect()  # Other tests' graphs.
    model = SimpleNamespace(
        max_position_embeddings=10_000_000,
        kv_layers=5,
        state_shape=(0, 0),
        least_key_width=50,
    )
    config = WorkerConfig("", "", max_model_len=wanted)
    assert sizing.Sizing(config, model, platforms.detect("toy")).context == expected


def test_a_step_is_one_copy_of_the_used_part(toy, tiny_model):
    runner = load(tiny_model, **OPTIONS, enforce_eager=True)
    copies = []

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            if function is torch.ops.aten.copy_.default and args[0].dtype == torch.uint8:
                copies.append((len(args[0]), args[2:] == (True,)))
            return function(*args, **(kwargs or {}))

    with Watch():
        runner.run(decode([3, 3]))
        runner.run(decode([3, 3 + 32 * 5]))
    size = copies[0][0]
    assert copies == [(size, True), (size + 5 * 4, True)]


def test_a_step_reads_nothing_back_from_the_device(toy, config_only, monkeypatch):
    """Tensors on torch's meta device have no values, so any read of one raises."""
    meta = dataclasses.replace(platforms.detect("toy"), name="meta", device_type="meta")
    monkeypatch.setattr(platforms, "PLATFORMS", [meta])
    fetched = []

    def fetch(_, result, rows):
        fetched.append(tuple(result.shape))
        return np.zeros(result.shape)

    monkeypatch.setattr(StagedBuffer, "fetch", fetch)
    options = {"load_format": "dummy", "enforce_eager": True, "kv_cache_memory_bytes": 1_000_000}
    runner = load(config_only, **OPTIONS | options | {"device": "meta"})
    runner.launch(decode([3, 40, 9]))
    assert fetched == [(3,), (3, 20), (3, 20), (3,), (3,)]


def serve_script(model, monkeypatch, script, **options):
    """Each poll of the socket takes the script's next entry: a batch, or None for no message."""
    events, script = [], deque(script)

    def receive(limits, wait, timeout_ms):
        if script and (batch := script.popleft()):
            events.append("launch")
            return b"", batch() if callable(batch) else batch
        if wait and not script:
            raise KeyboardInterrupt
        return None

    endpoint = SimpleNamespace(
        receive=receive, answer=lambda _, reply: events.append(reply), close=lambda: None
    )
    monkeypatch.setattr(service, "WorkerEndpoint", lambda _: endpoint)
    monkeypatch.setattr(service.gc, "freeze", lambda: None)
    with pytest.raises(KeyboardInterrupt):
        service.serve(WorkerConfig(model, "", **OPTIONS | options))
    return events


@pytest.mark.parametrize(("device", "order"), [("toy", "LLALAA"), ("portable", "LALALA")])
def test_a_batch_that_arrives_during_a_step_is_launched_at_once(
    toy, tiny_model, monkeypatch, device, order
):
    script = [decode([3]), None, None, decode([4]), None, decode([5])]
    events = serve_script(tiny_model, monkeypatch, script, device=device)
    assert "".join("L" if event == "launch" else "A" for event in events) == order


def test_running_out_of_memory_in_a_step_fails_that_batch_alone(toy, tiny_model, monkeypatch):
    def too_large():
        monkeypatch.setattr(ops.sample, "_kernel", exhausted)
        return sampled(make_batch([[1, 2]], [0], [[1]]))

    events = serve_script(tiny_model, monkeypatch, [too_large, decode([3])])
    failure, output = (event for event in events if event != "launch")
    assert failure.reason.startswith("the worker ran out of memory")
    assert len(output.tokens) == 1


def test_dummy_weights_need_no_files_and_never_change(config_only):
    batch = make_batch([[1, 2, 3]], [0], [[1]])
    first, second = (
        load(config_only, device="portable", load_format="dummy").run(batch).logits
        for _ in range(2)
    )
    assert np.isfinite(first).all()
    assert first.std() > 0.01
    assert (first == second).all()


def test_dummy_weights_that_do_not_fit_are_refused(toy, config_only, monkeypatch):
    monkeypatch.setattr(toy, "used_by_others", toy.TOTAL_BYTES - 1_000_000)
    with pytest.raises(OnwardError, match="too little memory: loading"):
        load(config_only, **OPTIONS, load_format="dummy")
