"""Pooling on an accelerator."""

import dataclasses

import numpy as np
import pytest
from transformers import BertConfig

from onward_protocol import ForwardInput
from onward_worker.kernels import platforms
from onward_worker.runner.buffers import StagedBuffer
from tests.checkpoints import TINY_LLAMA
from tests.sentence_files import add_modules
from tests.worker.batches import load


@pytest.mark.parametrize("modes", [["cls"], ["lasttoken", "mean", "weightedmean"]], ids="+".join)
def test_a_step_reads_only_its_vectors_back(toy, tmp_path, monkeypatch, modes):
    """Tensors on torch's meta device have no values, so any read of one raises."""
    meta = dataclasses.replace(platforms.detect("toy"), name="meta", device_type="meta")
    monkeypatch.setattr(platforms, "PLATFORMS", [meta])
    monkeypatch.setattr(StagedBuffer, "fetch", lambda _, result, rows: np.zeros(result.shape))
    sizes = TINY_LLAMA | {"vocab_size": 9, "max_position_embeddings": 4}
    BertConfig(architectures=["BertModel"], **sizes).save_pretrained(tmp_path)
    add_modules(tmp_path, ("Pooling", {"pooling_mode": modes}), ("Dense", {"out_features": 5}))
    runner = load(str(tmp_path), device="meta", load_format="dummy", max_num_seqs=2)
    assert runner.run(ForwardInput.from_prompts([[1, 2, 3], [4]], 32)).logits.shape == (2, 5)
