"""Each type of ggml's blocks, against the `gguf` package's own dequantizer."""

import gguf
import numpy as np
import pytest
import torch
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType

from onward_protocol import OnwardError
from onward_protocol.hub.gguf.header import GgufTensor
from onward_worker.kernels.quantized import GroupValues, QuantizedMatrix
from onward_worker.weights.readers import gguf_blocks

NATIVE = "Q4_0 Q4_1 Q5_0 Q5_1 Q8_0 Q2_K Q3_K Q4_K Q5_K Q6_K IQ4_NL IQ4_XS MXFP4 NVFP4".split()  # noqa: SIM905
OTHERS = "F32 F16 BF16 IQ1_S IQ1_M IQ2_XXS IQ2_XS IQ2_S IQ3_XXS IQ3_S TQ1_0 TQ2_0".split()  # noqa: SIM905
ROWS, COLUMNS = 41, 768

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # Some scales are not finite.


def random_tensor(path, name):
    kind = GGMLQuantizationType[name]
    weights, size = GGML_QUANT_SIZES[kind]
    content = np.random.default_rng(kind).integers(
        256, size=(ROWS, COLUMNS // weights * size), dtype=np.uint8
    )
    path.write_bytes(b"start" + content.tobytes())
    return GgufTensor(path, 5, kind, (ROWS, COLUMNS)), gguf.dequantize(content, kind)


@pytest.mark.parametrize("name", NATIVE + OTHERS)
def test_any_bytes_give_the_same_floats(tmp_path, monkeypatch, name):
    monkeypatch.setattr(gguf_blocks, "_CHUNK_WEIGHTS", 7 * COLUMNS)
    tensor, expected = random_tensor(tmp_path / "blocks", name)
    for rows in (range(ROWS), range(3, 4), range(5, 27)):
        loaded = gguf_blocks.load_rows(tensor, rows)
        assert isinstance(loaded, QuantizedMatrix) == (name in NATIVE)
        floats = loaded.dequantize() if name in NATIVE else loaded.float()
        np.testing.assert_array_equal(floats, expected[rows])
    stored = gguf_blocks.stored_format(tensor.type)
    assert (stored is None) if name in OTHERS[:3] else (bool(stored.codes) == (name in NATIVE))


@pytest.mark.parametrize("name", NATIVE)
def test_codes_and_scales_are_narrow(tmp_path, name):
    tensor, _ = random_tensor(tmp_path / "blocks", name)
    matrix = gguf_blocks.load_rows(tensor, range(ROWS))
    lowest = -(1 << matrix.bits - 1) if matrix.signed else 0
    assert matrix.codes.dtype == torch.int8
    assert [int(end) for end in matrix.codes.aminmax()] == [lowest, lowest + (1 << matrix.bits) - 1]
    scales = sum(own.values.nbytes for own in vars(matrix).values() if isinstance(own, GroupValues))
    bits = matrix.bits + 8 * scales / (ROWS * COLUMNS)
    assert bits <= (1.25 if name == "Q2_K" else 1.12) * gguf_blocks.stored_format(tensor.type).bits


def test_a_file_that_shrinks_after_it_was_opened(tmp_path):
    tensor, _ = random_tensor(tmp_path / "blocks", "Q4_K")
    tensor.path.write_bytes(bytes(100))
    for rows in (range(ROWS), range(30, ROWS)):
        with pytest.raises(OnwardError, match="cut short"):
            gguf_blocks.load_rows(tensor, rows)
