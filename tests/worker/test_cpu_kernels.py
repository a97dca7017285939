"""The CPU kernels against the portable reference, and against themselves in other batches."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from onward_worker.kernels import cpu, ops
from onward_worker.kernels.operands import Activation
from onward_worker.kernels.ops import AttentionSpec, HeadNorms, KVCacheGroupSpec
from onward_worker.layers.rope import RopeConfig, cos_sin_table
from tests.worker.batches import block_tables, metadata_of

EXACT, PACKED = torch.float32, torch.bfloat16
CPU = torch.device("cpu")


def error(actual, expected):
    return float((actual - expected).norm() / expected.norm().clamp(min=1e-30))


def reference_linear(x, weight):
    out = torch.nn.functional.linear(x, weight.matrix, weight.bias)
    return ops.activate(out, weight)


def tuned(name):
    return getattr(cpu, name)


def portable(name):
    return getattr(ops, name).portable


@pytest.mark.parametrize(
    ("dtype", "bits", "tolerance"),
    [(EXACT, None, 1e-5), (PACKED, None, 6e-3), (PACKED, 8, 0.025), (PACKED, 4, 0.3)],
)
@settings(max_examples=40)
@given(
    rows=st.sampled_from([*range(15), 31, 257, 530]),
    inputs=st.sampled_from([64, 40, 100, 192, 385, 960]),
    outputs=st.sampled_from([32, 31, 100]),
    gated=st.booleans(),
    activation=st.sampled_from(Activation),
)
def test_linear(dtype, bits, tolerance, rows, inputs, outputs, gated, activation):
    torch.manual_seed(0)
    x, matrix = torch.randn(rows, inputs), torch.randn(outputs * (1 + gated), inputs)
    bias = torch.randn(len(matrix))
    weight = cpu.pack_weight(matrix, bias, gated, dtype, bits, activation)
    out = cpu.linear(x, weight)
    exact = ops.pack_weight.portable(matrix, bias, gated, EXACT, None, activation)
    assert error(out, reference_linear(x, exact)) < tolerance
    assert torch.equal(out[-1:], cpu.linear(x[-1:], weight))


@pytest.mark.parametrize("rows", [1, 24])
@pytest.mark.parametrize("width", [64, 28_672])
def test_the_largest_possible_sum_does_not_overflow(rows, width):
    """One value in each 64 becomes 64 equal ones, all of them the largest integer."""
    x = torch.zeros(rows, width)
    x[:, ::64] = 3.0
    matrix = torch.stack([x[0], -x[0]])
    assert error(cpu.linear(x, cpu.pack_weight(matrix, None, False, PACKED)), x @ matrix.T) < 5e-3


def test_outliers_zeros_and_nan_stay_in_their_rows():
    torch.manual_seed(0)
    x, matrix = torch.randn(16, 256), torch.randn(40, 256)
    x[0, 7], x[1], x[2, 9], x[3, 0] = 1e6, 0, torch.nan, torch.inf
    x[4] *= 1e-20
    matrix[5] = 0
    out = cpu.linear(x, cpu.pack_weight(matrix, None, False, PACKED))
    assert out[2:4].isnan().all()
    assert not out[1].any()
    for row in (0, *range(4, 16)):
        assert error(out[row].double(), (x[row] @ matrix.T).double()) < 6e-3


def attend(kernels, dtype, shape, sequences, steps, window=None, rotated=1, norms=None, **options):
    """Feeds each sequence's rows in these steps, and returns each sequence's output."""
    heads, kv_heads, head_dim = shape
    tables = block_tables([len(rows) for rows in sequences])
    cache = kernels("allocate_cache")(
        KVCacheGroupSpec(kv_heads, head_dim, dtype, layers=2), tables.max() + 1, CPU
    )
    cache.view(torch.float32).fill_(torch.nan)  # What earlier requests may have left.
    table = cos_sin_table(RopeConfig(), int(head_dim * rotated), 1024)
    spec = AttentionSpec(window, **options)
    done, outputs = [0] * len(sequences), [[] for _ in sequences]
    for counts in steps:
        metadata = metadata_of(counts, done, tables)
        qkv = torch.cat(
            [rows[d : d + n] for rows, d, n in zip(sequences, done, counts, strict=True)]
        )
        cos_sin = table[metadata.positions] if rotated else None
        query = kernels("rotate_and_cache")(qkv, cos_sin, cache[:, 1], metadata, head_dim, norms)
        attended = kernels("attention")(query, cache[:, 1], metadata, spec)
        assert attended.shape == (sum(counts), heads * head_dim)
        for output, part in zip(outputs, attended.split(counts), strict=True):
            output.append(part)
        done = [d + n for d, n in zip(done, counts, strict=True)]
    return torch.cat([part for output in outputs for part in output])


@pytest.mark.parametrize(("dtype", "tolerance"), [(EXACT, 1e-5), (PACKED, 1e-3)])
@settings(max_examples=30)
@given(
    shape=st.sampled_from([(6, 2, 64), (2, 2, 16), (5, 1, 80), (2, 1, 128)]),
    steps=st.lists(
        st.lists(st.sampled_from([1, 0, 2, 31, 32, 33, 200]), min_size=3, max_size=3),
        min_size=1,
        max_size=4,
    ).filter(lambda steps: any(map(any, steps))),
    window=st.sampled_from([None, 1, 40]),
)
def test_attention(dtype, tolerance, shape, steps, window):
    torch.manual_seed(0)
    lengths = [sum(counts) for counts in zip(*steps, strict=True)]
    sequences = [2 * torch.randn(n, (shape[0] + 2 * shape[1]) * shape[2]) for n in lengths]
    chunked = attend(tuned, dtype, shape, sequences, steps, window)
    assert error(chunked, attend(portable, EXACT, shape, sequences, steps, window)) < tolerance
    assert torch.equal(chunked, attend(tuned, dtype, shape, sequences, [lengths], window))


@settings(max_examples=40)
@given(
    head=st.sampled_from([(EXACT, 24), (EXACT, 192), (PACKED, 72), (PACKED, 256)]),
    lengths=st.lists(st.sampled_from([1, 2, 33, 390]), min_size=1, max_size=2),
    rotated=st.sampled_from([0, 0.25, 1]),
    normed=st.booleans(),
    scale=st.sampled_from([None, 0.03]),
    causal=st.booleans(),
)
def test_attention_options(head, lengths, rotated, normed, scale, causal):
    torch.manual_seed(0)
    dtype, head_dim = head
    shape, sequences = (4, 2, head_dim), [torch.randn(n, 8 * head_dim) for n in lengths]
    norms = HeadNorms(*torch.randn(2, head_dim), 0.1) if normed else None
    options = {"rotated": rotated, "norms": norms, "scale": scale, "causal": causal}
    together = attend(tuned, dtype, shape, sequences, [lengths], **options)
    expected = attend(portable, EXACT, shape, sequences, [lengths], **options)
    assert error(together, expected) < (1e-5 if dtype == EXACT else 1e-3)
    alone = attend(tuned, dtype, shape, sequences[:1], [lengths[:1]], **options)
    assert torch.equal(together[: len(alone)], alone)


@pytest.mark.parametrize("options", [{}, {"window": 20}, {"causal": False}], ids=str)
def test_attention_with_a_bias(options):
    torch.manual_seed(0)
    call = (EXACT, (4, 2, 16), [torch.randn(n, 8 * 16) for n in (71, 4)], [[70, 3], [1, 1]])
    biased = options | {"bias": torch.randn(4, 143)}
    expected = attend(portable, *call, **biased)
    assert error(attend(tuned, *call, **biased), expected) < 1e-5
    assert error(attend(portable, *call, **options), expected) > 0.1


def test_flat_attention_over_equal_values_does_not_overflow():
    qkv = torch.cat([torch.zeros(800, 128), torch.ones(800, 64)], dim=1)
    attended = attend(tuned, PACKED, (1, 1, 64), [qkv], [[800]])
    torch.testing.assert_close(attended, torch.ones(800, 64), atol=1e-3, rtol=0)


@pytest.mark.parametrize("rows", [0, 1, 35])
@pytest.mark.parametrize("width", [7, 64, 100])
def test_embedding_and_norm(rows, width):
    table, ids = torch.randn(50, width), torch.randint(50, (rows,), dtype=torch.int32)
    assert error(cpu.embed(cpu.pack_weight(table, None, False, PACKED), ids), table[ids]) < 3e-3
    residual, weight = (
        cpu.embed(cpu.pack_weight(table, None, False, EXACT), ids),
        torch.randn(width),
    )
    assert torch.equal(residual, table[ids])
    for update in (None, torch.randn(rows, width)):
        reference = residual.clone()
        expected = ops.add_rms_norm.portable(update, reference, weight, 1e-5, EXACT)
        torch.testing.assert_close(
            cpu.add_rms_norm(update, residual, weight, 1e-5, EXACT), expected
        )
        assert torch.equal(residual, reference)


@settings(max_examples=30)
@given(
    rows=st.sampled_from([0, 1, 35]),
    width=st.sampled_from([7, 64, 100]),
    updated=st.booleans(),
    replaces=st.booleans(),
    scale=st.sampled_from([0.22, 12]),
)
def test_scales_layer_norms_and_angles(rows, width, updated, replaces, scale):
    torch.manual_seed(0)
    table, (weight, bias) = torch.randn(50, width) + 3, torch.randn(2, width)
    update = torch.randn(rows, width) if updated else None
    ids, offsets = (torch.randint(25, (n,), dtype=torch.int32) for n in (rows, 3 * rows))
    axes = torch.randint(3, (width,), dtype=torch.int32)

    def run(kernels):
        residual = kernels("embed")(kernels("pack_weight")(table, None, False, EXACT), ids, scale)
        return [
            kernels("add_rms_norm")(update, residual, weight, 0.1, EXACT, scale),
            kernels("add_layer_norm")(update, residual, weight, bias, 0.1, EXACT, replaces),
            residual,
            *(kernels("gather_angles")(table, ids, offsets, each) for each in (None, axes)),
        ]

    torch.testing.assert_close(run(tuned), run(portable), atol=1e-4, rtol=1e-5)
    packed = cpu.embed(cpu.pack_weight(table, None, False, PACKED), ids, scale)
    assert error(packed, table[ids] * scale) < 6e-3


def test_copy_blocks():
    cache = cpu.allocate_cache(KVCacheGroupSpec(2, 16, PACKED, layers=2), 5, CPU).random_(1000)
    expected = cache[[0, 1, 4, 1, 4]]
    cpu.copy_blocks(cache, *torch.tensor([[4, 1], [2, 3]], dtype=torch.int32))
    assert torch.equal(cache, expected)
