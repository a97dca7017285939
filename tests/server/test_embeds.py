"""`prompt_embeds` as torch and NumPy write them, read with neither torch nor an unpickler."""

import base64
from contextlib import suppress
from io import BytesIO
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from onward.errors import RequestError
from onward.inputs.prompt_embeds import read_embeds

LIMITS = SimpleNamespace(hidden_size=4, max_model_len=300, vocab_size=10)
TOKENIZER = SimpleNamespace(stop_token_ids={2})
ROWS = torch.randn(300, 4, generator=torch.Generator().manual_seed(0))


def saved(value):
    file = BytesIO()
    np.save(file, value) if isinstance(value, np.ndarray) else torch.save(value, file)
    return file.getvalue()


def read(content):
    [media] = read_embeds(base64.b64encode(content).decode(), LIMITS, TOKENIZER).media
    return media.embeddings


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_every_layout(dtype):
    rows = ROWS.to(dtype)
    views = [rows, rows[7:50:3], rows[:4].T, rows[None], rows[:1], torch.nn.Parameter(rows)]
    for tensor in views:
        np.testing.assert_array_equal(read(saved(tensor)), tensor.detach().float().reshape(-1, 4))


def test_a_view_does_not_keep_its_storage():
    assert read(saved(ROWS[:1])).base is None


def test_numpy():
    np.testing.assert_array_equal(read(saved(ROWS.double().numpy())), ROWS)


class Call:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return self.path.touch, ()


def test_whatever_is_not_one_matrix_of_floats_is_refused(tmp_path):
    call = Call(tmp_path / "called")
    others = [call, np.array([call]), [ROWS, ROWS + 1], {"rows": ROWS}, ROWS.to_sparse()]
    others += [ROWS.int(), ROWS.int().numpy(), ROWS[0], torch.zeros(1, 4).expand(9, 4)]
    for value in [*others, ROWS.view(2, -1, 4), np.full((1, 4), 1e300)]:
        with pytest.raises(RequestError, match="prompt_embeds"):
            read(saved(value))
    assert not call.path.exists()


@settings(max_examples=300)
@given(st.sampled_from([saved(ROWS[:2].clone()), saved(ROWS[:2].numpy())]), st.data())
def test_damage_gives_a_refusal_or_finite_rows(content, data):
    at, byte = data.draw(st.integers(0, len(content) - 1)), data.draw(st.integers(0, 255))
    with suppress(RequestError):
        rows = read(content[:at] + bytes([byte]) + content[at + 1 :])
        assert rows.shape[1:] == (4,)
        assert np.isfinite(rows).all()
