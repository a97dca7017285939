"""The dispatched operations, each with its portable torch version.

`dtype` is the least precision that a result must have: a platform's kernels may keep more.
The residual stream is float32 everywhere.
"""

import functools
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from onward_protocol.arrays import ceil_div
from onward_protocol.errors import OnwardError
from onward_protocol.forward import ForwardType
from onward_protocol.sampling import MAX_LOGPROBS, NOT_FINITE, SAMPLE
from onward_worker.kernels import noise
from onward_worker.kernels.dispatch import Operation
from onward_worker.kernels.operands import (
    BLOCK_SIZE,
    RULED_OUT,
    Activation,
    AttentionMetadata,
    CacheShape,
    HeadNorms,
    Packing,
    RowLogprobs,
    SamplingRows,
    Weight,
)

_MOST_GATHERED_KEYS = 512 * 1024
"""Enough for every graph. A larger decode step goes one sequence at a time, to bound memory."""
_FUNCTIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    Activation.GELU: functional.gelu,
    Activation.GELU_TANH: functools.partial(functional.gelu, approximate="tanh"),
    Activation.RELU: functional.relu,
}


@Operation
def store_tokens(input_ids: Tensor, cells: Tensor, tokens: Tensor) -> None:
    """Write tokens to these flat indices of the slot table. Negative ones become 0."""
    input_ids.view(-1)[cells] = tokens.clamp(min=0)


@Operation
def remove_padding(input_ids: Tensor, packing: Packing) -> Tensor:
    """Join the leading tokens of each sequence's row of the slot table."""
    sequence = packing.batch_id_per_token
    column = torch.arange(len(sequence), device=sequence.device) - packing.cu_seqlens_q[sequence]
    return input_ids[packing.slots[sequence], column]


@Operation
def rebuild_padding(hidden: Tensor, packing: Packing) -> Tensor:
    """Gather each sequence's last rows, those that need logits. A stopped one's are zeros."""
    sequence = packing.batch_id_per_row
    if len(hidden) == 0:
        return hidden.new_zeros(len(sequence), hidden.shape[1])
    rows = torch.arange(len(sequence), device=sequence.device)
    source = packing.cu_seqlens_q[sequence + 1] - packing.cu_seqlens_q_output[sequence + 1] + rows
    stopped = source < packing.cu_seqlens_q[sequence]
    return hidden[source.clamp(min=0)].masked_fill(stopped[:, None], 0)


@Operation
def embed(table: Weight, token_ids: Tensor, scale: float = 1.0) -> Tensor:
    return table.matrix[token_ids].float() * scale


@Operation
def place_rows(residual: Tensor, indices: Tensor, rows: Tensor) -> None:
    """Overwrite these rows of `residual` with the leading ones of `rows`."""
    residual[indices] = rows[: len(indices)]


@Operation
def add_rms_norm(
    update: Tensor | None,
    residual: Tensor,
    weight: Tensor,
    eps: float,
    dtype: torch.dtype,
    scale: float = 1.0,
) -> Tensor:
    """Add `update * scale` to `residual` in place, and return the normalised sum."""
    if update is not None:
        residual.add_(update, alpha=scale)
    return functional.rms_norm(residual.float(), weight.shape, weight, eps).to(dtype)


@Operation
def add_layer_norm(
    update: Tensor | None,
    residual: Tensor,
    weight: Tensor,
    bias: Tensor,
    eps: float,
    dtype: torch.dtype,
    replaces: bool = False,
) -> Tensor:
    """Like `add_rms_norm`. If it `replaces`, `residual` becomes the result instead of the sum."""
    if update is not None:
        residual += update
    normed = functional.layer_norm(residual, weight.shape, weight, bias, eps)
    if replaces:
        residual.copy_(normed)
    return normed.to(dtype)


@Operation
def pack_weight(
    matrix: Tensor,
    bias: Tensor | None,
    gated: bool,
    dtype: torch.dtype,
    bits: int | None = None,
    activation: Activation = Activation.NONE,
    input_sizes: Tensor | None = None,
) -> Weight:
    """`bits` asks for integer weights of that width. A gate's activation is SiLU by default.

    `input_sizes` say how large each input usually is, so that integers can be rounded to suit.
    """
    if bits is not None:
        raise OnwardError("this device cannot run --quantization: only the CPU kernels can")
    offsets = None if bias is None else bias.to(dtype)
    return Weight(matrix.to(dtype), offsets, gated, activation=activation)


@Operation
def linear(x: Tensor, weight: Weight) -> Tensor:
    return activate(functional.linear(x, weight.matrix, weight.bias), weight)


def activate(product: Tensor, weight: Weight) -> Tensor:
    if function := _FUNCTIONS.get(weight.activation):
        gate, *value = product.chunk(1 + weight.gated, dim=-1)
        active = function(gate)
        return active * value[0] if value else active
    if weight.gated:
        return swiglu(product)
    return functional.silu(product) if weight.activation else product


@Operation
def swiglu(x: Tensor, y: Tensor | None = None) -> Tensor:
    if y is None:
        x, y = x.chunk(2, dim=-1)
    return functional.silu(x) * y


@Operation
def allocate_cache(shape: CacheShape, blocks: int, device: torch.device) -> Tensor:
    """The KV cache, indexed by block and then by layer. The rest is up to the platform."""
    size = (blocks, shape.layers, 2, BLOCK_SIZE, shape.kv_heads, shape.head_dim)
    return torch.empty(size, dtype=shape.dtype, device=device)


@Operation
def copy_blocks(cache: Tensor, sources: Tensor, destinations: Tensor) -> None:
    cache[destinations] = cache[sources]


@Operation
def gather_angles(
    table: Tensor, positions: Tensor, offsets: Tensor, axes: Tensor | None = None
) -> Tensor:
    """Each token's row of a rotation table.

    With `axes`, each column adds that one of the token's three `offsets` to the position.
    """
    if axes is None:
        return table[positions]
    return table.gather(0, (positions[:, None] + offsets.view(-1, 3)[:, axes]).long())


@Operation
def rotate_and_cache(
    qkv: Tensor,
    cos_sin: Tensor | None,
    cache: Tensor,
    metadata: AttentionMetadata,
    head_dim: int | None = None,
    norms: HeadNorms | None = None,
) -> Tensor:
    """Rotate queries and keys, and write keys and values to one layer's cache.

    `cos_sin` has a row for each token. If it is narrower than a head, or absent, the head's other
    elements stay as they are, and `head_dim` is needed. Returns [tokens, heads, head_dim] queries,
    of which `qkv` may have none.
    """
    kv_heads = cache.shape[-2]
    heads = torch.unflatten(qkv, 1, (-1, head_dim or cache.shape[-1]))
    turned = heads[:, :-kv_heads].to(torch.float32, copy=True)
    if norms is not None:
        turned = functional.rms_norm(turned, norms.key.shape, eps=norms.eps)
        turned[:, :-kv_heads] *= norms.query
        turned[:, -kv_heads:] *= norms.key
    if cos_sin is not None:
        cos, sin = cos_sin[:, None].chunk(2, dim=-1)
        part = turned[..., : cos_sin.shape[1]]
        low, high = part.chunk(2, dim=-1)
        part[:] = torch.cat([low * cos - high * sin, high * cos + low * sin], dim=-1)
    turned = turned.to(qkv.dtype)
    block, offset = metadata.cache_slots // BLOCK_SIZE, metadata.cache_slots % BLOCK_SIZE
    cache[block, 0, offset] = turned[:, -kv_heads:]
    cache[block, 1, offset] = heads[:, -kv_heads:]
    return turned[:, :-kv_heads]


@Operation
def attention(
    query: Tensor,
    cache: Tensor,
    metadata: AttentionMetadata,
    window: int | None = None,
    scale: float | None = None,
    causal: bool = True,
) -> Tensor:
    """Attention over one layer's cache. Returns [tokens, heads * head_dim].

    With a window, a causal query sees only that many keys, its own included. Any other sees all of
    its sequence's. Scores are scaled by `head_dim ** -0.5` unless `scale` is given.
    """
    host = metadata.host
    gathered = len(query) * metadata.meta.max_kv_len
    decoding = metadata.meta.forward_type is ForwardType.DECODE and host.query_lens.all()
    if decoding and gathered <= _MOST_GATHERED_KEYS:
        return _decode_attention(query, cache, metadata, window, scale)
    output = torch.empty_like(query)
    first_token = first_page = 0
    for new, cached in zip(host.query_lens.tolist(), host.cached_lens.tolist(), strict=True):
        tokens, pages = slice(first_token, first_token + new), ceil_div(cached + new, BLOCK_SIZE)
        blocks = metadata.indices[first_page : first_page + pages]
        visible = append_mask(new, cached + new, query.device) if causal else None
        if visible is not None and window is not None:
            visible = visible.triu(cached - window + 1)
        keys, values = cache[blocks].transpose(0, 1).flatten(1, 2)[:, None, : cached + new]
        output[tokens] = _attend(query[None, tokens], keys, values, visible, scale)[0]
        first_token, first_page = tokens.stop, first_page + pages
    return output.flatten(1)


def append_mask(query_len: int, kv_len: int, device: torch.device) -> Tensor:
    return torch.ones(query_len, kv_len, dtype=torch.bool, device=device).tril(kv_len - query_len)


def _decode_attention(
    query: Tensor,
    cache: Tensor,
    metadata: AttentionMetadata,
    window: int | None,
    scale: float | None,
) -> Tensor:
    """Every sequence at once, padded to the longest."""
    first, end = metadata.indptr[:-1, None], metadata.indptr[1:, None]
    kv_lens = (end - first - 1) * BLOCK_SIZE + metadata.last_page_len[:, None]
    offsets = torch.arange(metadata.meta.max_kv_len, device=query.device)
    # Padding repeats the last token, because memory past it may hold NaN.
    held = torch.minimum(offsets, kv_lens - 1)
    blocks = metadata.indices[first + held // BLOCK_SIZE]
    keys, values = cache[blocks, :, held % BLOCK_SIZE].unbind(2)
    visible = offsets < kv_lens
    if window is not None and window < metadata.meta.max_kv_len:
        visible &= offsets >= kv_lens - window
    return _attend(query[:, None], keys, values, visible[:, None, None], scale).flatten(1)


def _attend(
    query: Tensor, keys: Tensor, values: Tensor, visible: Tensor | None, scale: float | None
) -> Tensor:
    query, keys, values = (tensor.transpose(1, 2) for tensor in (query, keys, values))
    output = functional.scaled_dot_product_attention(
        query, keys, values, visible, scale=scale, enable_gqa=True
    )
    return output.transpose(1, 2)


@Operation
def mask_logits(logits: Tensor, rows: Tensor, masks: Tensor) -> None:
    """In each of these float32 rows, rule out the tokens whose bit in the row's mask is 0."""
    bits = torch.arange(8, dtype=torch.uint8, device=masks.device)
    allowed = (masks.view(torch.uint8)[:, :, None] >> bits & 1).flatten(1)[:, : logits.shape[1]]
    logits.index_add_(0, rows, torch.where(allowed.bool(), 0.0, RULED_OUT))


@Operation
def sample(logits: Tensor, rows: SamplingRows) -> Tensor:
    """Each row's token: its target, a draw after top-k, top-p and min-p, or NOT_FINITE."""
    logits, vocab_size = logits.float(), logits.shape[1]
    gaps = logits.amax(1, keepdim=True) - logits
    weights = torch.exp(-gaps / rows.temperature[:, None].clamp(min=noise.LEAST_TEMPERATURE))
    sorted_gaps, order = gaps.sort(1)
    top_k = torch.where(rows.top_k > 0, rows.top_k, vocab_size).clamp(max=vocab_size)
    kept = gaps <= sorted_gaps.gather(1, top_k[:, None].long() - 1)
    mass = (weights * kept).gather(1, order).cumsum(1)
    last = (mass < rows.top_p[:, None] * mass[:, -1:]).sum(1, keepdim=True)
    kept &= (gaps <= sorted_gaps.gather(1, last)) | (rows.top_p[:, None] == 1)
    kept &= weights >= rows.min_p[:, None]
    draws = noise.exponential(rows.seed, rows.row_positions, vocab_size)
    drawn = (weights * kept / draws).argmax(1)
    tokens = torch.where(rows.temperature > 0, drawn, logits.argmax(1))
    tokens = torch.where(rows.targets == SAMPLE, tokens, rows.targets)
    return torch.where(logits.isfinite().all(1), tokens, NOT_FINITE).int()


@Operation
def logprobs(logits: Tensor, tokens: Tensor, num_logprobs: Tensor) -> RowLogprobs:
    """Each token's logprob, alternatives and rank. What a row did not ask for is zeros."""
    scores = logits.float().log_softmax(1)
    places = tokens.clamp(min=0)[:, None].long()
    chosen, ranks = scores.gather(1, places)[:, 0], 1 + (logits > logits.gather(1, places)).sum(1)
    top_logprobs, top_tokens = scores.topk(MAX_LOGPROBS)
    unwanted = torch.arange(MAX_LOGPROBS, device=logits.device) >= num_logprobs[:, None]
    return RowLogprobs(
        chosen.masked_fill(num_logprobs < 0, 0),
        top_tokens.masked_fill(unwanted, 0).int(),
        top_logprobs.masked_fill(unwanted, 0),
        ranks.masked_fill(num_logprobs < 0, 0).int(),
    )
