"""Checks what a model reads besides token ids, in a batch or in one request."""

import numpy as np

from onward_protocol.arrays import I32, F32Matrix, I32Matrix, U8Image
from onward_protocol.bounds import check_limit, check_range
from onward_protocol.control import WorkerInfo
from onward_protocol.embedding import MAX_IMAGE_BYTES, Embedding, Multimodal, States
from onward_protocol.errors import ProtocolError
from onward_protocol.forward import SAMPLE, ForwardInput
from onward_protocol.requests import Submit


def check_embedding(batch: ForwardInput, group: Embedding, limits: WorkerInfo) -> None:
    sequences, tokens = batch.meta.num_sequences, len(batch.token_ids)
    if (inputs := group.inputs) is not None:
        count = min(len(inputs.token_indices), tokens)
        check_range("token_indices", inputs.token_indices, count, 0, tokens - 1)
        _check_rows(inputs.rows, count, limits)
    if group.states is not None:
        _check_states(group.states, sequences, limits)
    if group.next_tokens is not None:
        check_range("next_tokens", group.next_tokens, sequences, SAMPLE, limits.vocab_size - 1)
    if group.second_texts is not None:
        check_range("second_texts", group.second_texts, sequences, 0, limits.max_model_len)


def check_images(batch: ForwardInput, group: Multimodal, limits: WorkerInfo) -> None:
    attention = batch.attention
    for item in group.images:
        _check_pixels(item.pixels, limits)
        if not 0 <= item.sequence < batch.meta.num_sequences:
            raise ProtocolError(f"an image names sequence {item.sequence}, which is not there")
        start = attention.cached_lens.item(item.sequence)
        stop = start + attention.query_lens.item(item.sequence)
        if item.offset < 0 or max(item.offset, start) >= min(item.offset + item.length, stop):
            raise ProtocolError("an image has none of its tokens in this step")


def check_position_offsets(offsets: I32Matrix, positions: I32, limits: WorkerInfo) -> None:
    if offsets.shape != (len(positions), 3):
        raise ProtocolError("position_offsets needs three columns, and a row for each token")
    rotary = positions[:, None] + offsets
    check_range("a rotary position", rotary, len(positions), 0, limits.max_model_len - 1)


def check_prompt_media(request: Submit, limits: WorkerInfo) -> None:
    end, length = 0, len(request.prompt)
    for media in request.media:
        if not end <= media.offset < media.offset + media.length <= length:
            raise ProtocolError("media must lie within the prompt, in order")
        end = media.offset + media.length
        if media.pixels is not None and end < length:
            _check_pixels(media.pixels, limits)
        elif media.pixels is None and media.embeddings is not None:
            _check_rows(media.embeddings, media.length, limits)
        else:
            raise ProtocolError("media are embeddings, or an image that some text follows")
    if (offsets := request.position_offsets) is not None:
        check_position_offsets(offsets, np.arange(len(offsets), dtype=np.int32), limits)
        if not len(offsets) or offsets[-1].max() > 0:
            raise ProtocolError("position_offsets must end with a row that is not positive")
    if not 0 <= request.second_text < length:
        raise ProtocolError("second_text lies outside the prompt")


def _check_pixels(pixels: U8Image, limits: WorkerInfo) -> None:
    if not limits.takes_images:
        raise ProtocolError("this model takes no images")
    if pixels.shape[2] != 3 or not pixels.size:
        raise ProtocolError(f"an image has the shape {pixels.shape}, not (height, width, 3)")
    check_limit("bytes in an image", pixels.nbytes, MAX_IMAGE_BYTES)


def _check_rows(rows: F32Matrix, count: int, limits: WorkerInfo) -> None:
    if rows.shape != (shape := (count, limits.hidden_size)):
        raise ProtocolError(f"input embeddings have the shape {rows.shape}, not {shape}")


def _check_states(group: States, sequences: int, limits: WorkerInfo) -> None:
    last = limits.num_states - 1
    check_range("states.ids", group.ids, sequences, 1, last)
    if len(np.unique(group.ids)) < sequences:
        raise ProtocolError("states.ids names one state twice")
    for copy in filter(None, (group.restores, group.saves)):
        for ids in (copy.sources, copy.destinations):
            check_range("a copied state", ids, min(len(copy.sources), sequences), 1, last)
