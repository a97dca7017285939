"""A vendor's package, installed by pip, adds a platform and kernels."""

import dataclasses

import pytest
import torch

from onward_protocol import OnwardError, WorkerClient
from onward_protocol.control import Quantization
from onward_protocol.errors import WorkerError
from onward_worker.kernels import dispatch, ops, platforms
from tests.checkpoints import save_tiny_llama
from tests.launch import Command, Server
from tests.worker.batches import load, make_batch, packing_of, sampled


def test_the_plug_in_is_detected_and_what_it_lacks_is_portable(toy, capsys):
    assert platforms.detect().name == "toy"
    dispatch.use_platform(None)
    tuned = {name for name, op in dispatch.OPERATIONS.items() if op.kernel is not op.portable}
    assert tuned == {"rebuild_padding", "swiglu"}
    log = capsys.readouterr().err
    assert "without the toy-absent platform: ModuleNotFoundError" in log
    assert log.count("without the kernels in toy_vendor.no_such_module") == 1
    assert "toy_vendor.kernels.embed: TypeError: the operation has nothing called vendor_h" in log


def test_a_six_argument_kernel_is_adapted_once(toy):
    dispatch.use_platform(platforms.detect("toy"))
    hidden = torch.arange(1.0, 7)[:, None]
    rows = ops.rebuild_padding(hidden, packing=packing_of([3, 0, 1, 2], [1, 1, 1, 1]))
    assert rows[:, 0].tolist() == [3, 0, 4, 6]
    assert ops.rebuild_padding.kernel is ops.rebuild_padding.kernel
    assert ops.rebuild_padding.kernel.__module__ == "toy_vendor.kernels"


def test_an_option_that_a_kernel_lacks_is_not_dropped(toy):
    dispatch.use_platform(platforms.detect("toy"))
    x, y = torch.randn(2, 3, 4)
    expected = x * x.sigmoid() * y
    torch.testing.assert_close(ops.swiglu(torch.cat([x, y], 1)), expected)
    torch.testing.assert_close(ops.swiglu(x, y), expected)


def test_deterministic_kernels_come_first_and_are_required(toy, tiny_model):
    platform = dataclasses.replace(
        platforms.detect("toy"), deterministic_kernels="toy_vendor.miswired"
    )
    for deterministic, module in ((True, "toy_vendor.miswired"), (False, "toy_vendor.kernels")):
        dispatch.use_platform(platform, deterministic)
        assert ops.rebuild_padding.kernel.__module__ == module
    with pytest.raises(OnwardError, match="toy platform has no kernels for --deterministic"):
        load(tiny_model, device="toy", deterministic=True)


@pytest.mark.slow
def test_a_server_on_the_plug_in_gives_the_eager_answers(toy, tmp_path):
    model = save_tiny_llama(tmp_path)  # A server needs the tokenizer's whole vocabulary.
    prompts = [list(range(3, 3 + length)) for length in (1, 30, 75, 4, 9)]
    flags = ("--dtype", "float32", "--max-num-seqs", 8, "--max-num-batched-tokens", 64)
    with Server(model, *flags) as server:
        reply = server.complete(prompts, max_tokens=12, logprobs=0, extra={"ignore_eos": True})
        assert " on toy " in server.output()
    eager = load(model, device="portable", dtype="float32")
    for text, choice in zip(prompts, reply.choices, strict=True):
        assert len(choice.logprobs.token_logprobs) == 12
        for logprob in choice.logprobs.token_logprobs:
            logits = eager.run(make_batch([text], [0], [[1, 2, 3]], [1])).logits[0]
            best, token = torch.from_numpy(logits).log_softmax(0).max(0)
            assert logprob == pytest.approx(best.item(), abs=1e-4)
            text.append(token.item())


@pytest.mark.slow
def test_answers_keep_their_order_while_steps_overlap(toy, tiny_model, tmp_path):
    address = f"ipc://{tmp_path}/worker"
    with (
        Command("worker", tiny_model, "--bind", address, "--max-num-seqs", 2) as worker,
        worker.wait_for_output("loaded") and WorkerClient(address) as client,
    ):
        tokens = [5, -7, 6, 7, -7, 8]
        batches = [make_batch([[token]], [0], [[1]]) for token in tokens]
        alone = {t: client.forward(b).logits for t, b in zip(tokens, batches, strict=True) if t > 0}
        for batch in batches:
            client.send(batch)
        for token in tokens:
            if token < 0:
                with pytest.raises(WorkerError, match="token_ids"):
                    client.receive()
            else:
                assert (client.receive().logits == alone[token]).all()


def test_a_kernel_s_file_may_have_its_name(tmp_path, monkeypatch):
    (package := tmp_path / "own_kernels").mkdir()
    (package / "swiglu.py").write_text("def swiglu(x, y=None): return 'found'")
    (package / "__init__.py").write_text("import own_kernels.swiglu")
    monkeypatch.syspath_prepend(tmp_path)
    dispatch.use_platform(platforms.Platform("own", "cpu", lambda: True, "own_kernels"))
    try:
        assert ops.swiglu(None) == "found"
    finally:
        dispatch.use_platform(None)


def test_kernels_need_not_take_a_hint(tmp_path, monkeypatch, tiny_model):
    (tmp_path / "plain_kernels.py").write_text(
        "from onward_worker.kernels import ops\n"
        "def pack_weight(matrix, bias, gated, dtype, bits=None, activation=0):\n"
        "    return ops.pack_weight.portable(matrix.clone(), bias, gated, dtype)\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    plain = platforms.Platform("plain", "cpu", lambda: True, "plain_kernels")
    monkeypatch.setattr(platforms, "detect", lambda *_: plain)
    try:
        runner = load(tiny_model, device="plain", quantization=Quantization.INT8)
        output = runner.run(sampled(make_batch([[5, 6]], [0], [[1]]), num_logprobs=0))
    finally:
        dispatch.use_platform(None)
    assert output.logprobs.ranks.tolist() == [1]
