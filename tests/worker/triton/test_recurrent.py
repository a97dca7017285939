import pytest
import torch

from onward_worker.kernels import ops
from onward_worker.kernels import triton as kernels
from onward_worker.kernels.ops import DeltaShape
from tests.worker.hybrid import random_rule, run_in_steps, run_whole
from tests.worker.triton.device import DEVICE, assert_close, each_dtype, randn

pytestmark = pytest.mark.triton


@each_dtype
def test_sigmoid_gate(dtype):
    x, opening = randn(2, 3, 1100, dtype=dtype)
    expected = ops.sigmoid_gate(x.float(), opening.float())
    assert_close(kernels.sigmoid_gate(x, opening), expected)


@pytest.mark.parametrize(
    ("shape", "lens", "dtype"),
    [
        (DeltaShape(2, 4, 6, 34, 2), [3, 1], torch.float16),
        (DeltaShape(1, 1, 12, 8, 3), [46], torch.float32),
    ],
    ids=["heads and strips", "round the ring"],
)
def test_the_delta_rule_in_steps(shape, lens, dtype):
    rule = random_rule(shape, DEVICE)
    texts = [randn(n, shape.remembered + shape.values, dtype=dtype) for n in lens]
    expected = run_whole(ops.delta_rule, rule, [text.float() for text in texts])
    assert_close(run_in_steps(kernels.delta_rule, rule, texts, seed=0), expected)
