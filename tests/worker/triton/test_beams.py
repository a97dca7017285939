import pytest
import torch

from onward_worker.kernels import ops
from onward_worker.kernels import triton as kernels
from tests.worker.beam_cases import SHAPES, Case
from tests.worker.triton.device import DEVICE, assert_close, each_dtype

pytestmark = pytest.mark.triton


@each_dtype
@pytest.mark.parametrize("with_prompts", [True, False])
def test_beams_attend_as_if_their_keys_lay_end_to_end(with_prompts, dtype):
    case = Case([70, 1, 3], SHAPES[0], dtype, ops.allocate_cache, ops.rotate_and_cache, DEVICE)
    assert_close(*case.beams(kernels, [2, 3, 0], with_prompts))


def test_keys_without_queries_a_bias_and_an_uneven_head():
    writers = (ops.allocate_cache, kernels.rotate_and_cache)
    case = Case([66, 1], (4, 2, 24), torch.float32, *writers, DEVICE)
    assert_close(*case.encoder(kernels))
    assert_close(*case.beams(kernels, [1, 2], with_prompts=True))
