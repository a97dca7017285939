"""A tiny encoder, through the pooling runner and these kernels."""

import pytest
import torch
from transformers import BertModel

from onward_protocol import ForwardInput
from onward_worker.kernels import platforms
from tests.checkpoints import save_tiny
from tests.sentence_files import add_modules
from tests.worker.batches import load
from tests.worker.triton.device import ON_GPU
from tests.worker.triton.test_generation import INTERPRETED, prompts_of

pytestmark = pytest.mark.triton


def test_first_rows_equal_those_of_transformers(tmp_path, monkeypatch):
    sizes = {"vocab_size": 120, "num_attention_heads": 2, "max_position_embeddings": 64}
    folder = save_tiny(tmp_path, BertModel, dtype=torch.float32, **sizes)
    add_modules(folder, ("Pooling", {"pooling_mode": "cls"}))
    if not ON_GPU:
        monkeypatch.setattr(platforms, "PLATFORMS", (INTERPRETED,))
    runner, texts = load(folder, device="auto", dtype="float32"), prompts_of(35, 1, 4)
    vectors = runner.run(ForwardInput.from_prompts(texts, 32)).logits
    model = BertModel.from_pretrained(folder)
    expected = torch.stack([model(torch.tensor([text])).last_hidden_state[0, 0] for text in texts])
    torch.testing.assert_close(torch.from_numpy(vectors), expected, atol=1e-4, rtol=0)
