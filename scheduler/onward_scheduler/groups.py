"""Fills the optional fields of a `ForwardInput`, each by the function of its name."""

from array import array
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from onward_protocol.arrays import I32Matrix
from onward_protocol.diffusion import Diffusion, DiffusionStart
from onward_protocol.embedding import EmbeddingInput, StateCopy, States
from onward_protocol.forward import BlockCopy, ForwardInput, Speculation
from onward_protocol.guidance import Guidance, GuideStart
from onward_protocol.multimodal import Multimodal
from onward_protocol.recommendation import Recommendation
from onward_protocol.sampling import SAMPLE
from onward_protocol.selection import Selection
from onward_scheduler.batch import Batch, int32
from onward_scheduler.sequence import Sequence

Filler = Callable[[Batch, ForwardInput], Any]
_FILLERS: dict[str, Filler] = {}


def add_groups(batch: Batch, step: ForwardInput) -> ForwardInput:
    filled = ((name, fill(batch, step)) for name, fill in _FILLERS.items())
    groups = {name: group for name, group in filled if group is not None}
    return replace(step, **groups) if groups else step


def _fills(filler: Filler) -> Filler:
    _FILLERS[filler.__name__] = filler
    return filler


@_fills
def block_copy(batch: Batch, _: ForwardInput) -> BlockCopy | None:
    pairs = [(source.id, destination.id) for source, destination in batch.copies]
    return BlockCopy(*np.array(pairs, np.int32).T) if pairs else None


@_fills
def speculation(batch: Batch, _: ForwardInput) -> Speculation | None:
    if not batch.speculates:
        return None
    prefixes = array("i", b"".join(batch.newcomers.values()))
    reach = batch.table.reach.take(batch.slots)
    return Speculation(reach, int32(list(batch.newcomers)), int32(prefixes))


@_fills
def guidance(batch: Batch, _: ForwardInput) -> Guidance | None:
    guided = batch.table.has_rules.take(batch.slots).nonzero()[0]
    vacated, batch.table.vacated = batch.table.vacated, []
    if not (len(guided) or vacated):
        return None
    starts = [
        GuideStart(index, rules, int32(prefix), hash(batch.sequences[index].tenant))
        for index, prefix in batch.newcomers.items()
        if (rules := batch.sequences[index].request.logits_processors)
    ]
    return Guidance(guided.astype(np.int32), tuple(starts), int32(vacated))


@_fills
def selection(batch: Batch, _: ForwardInput) -> Selection | None:
    queries = [s.request.query for s in batch.sequences] if batch.logits_only else []
    if not any(queries):
        return None
    top_k, row = np.zeros(sum(batch.row_counts), np.int32), 0
    picks = np.zeros((len(top_k), max(q.picks.shape[1] for q in queries if q)), np.int32)
    for sequence, query, rows in zip(batch.sequences, queries, batch.row_counts, strict=True):
        if query is not None:
            stop = len(query.picks) - (sequence.end - sequence.next_row)
            top_k[row : row + rows] = query.top_k
            picks[row : row + rows, : query.picks.shape[1]] = query.picks[stop - rows : stop]
        row += rows
    return Selection(top_k, picks, whole_rows=not all(queries))


@_fills
def embedding(batch: Batch, _: ForwardInput) -> EmbeddingInput | None:
    sequences, limits, inputs = batch.sequences, batch.limits, batch.media.input_embeddings()
    states = next_tokens = second_texts = None
    if limits.num_states:
        ids = int32([sequence.state_id for sequence in sequences])
        states = States(ids, _state_copy(batch.restores), _state_copy(batch.saves))
    if limits.needs_next_tokens:
        next_tokens = int32([_next_token(sequence) for sequence in sequences])
    if limits.pooling:
        second_texts = int32([sequence.request.second_text for sequence in sequences])
    parts = (inputs, states, next_tokens, second_texts)
    return None if all(part is None for part in parts) else EmbeddingInput(*parts)


@_fills
def multimodal(batch: Batch, _: ForwardInput) -> Multimodal | None:
    return Multimodal(tuple(batch.media.images)) if batch.media.images else None


@_fills
def position_offsets(batch: Batch, step: ForwardInput) -> I32Matrix | None:
    if not batch.limits.takes_images:
        return None
    offsets, first, attention = None, 0, step.attention
    lengths = zip(attention.cached_lens.tolist(), attention.query_lens.tolist(), strict=True)
    for sequence, (start, count) in zip(batch.sequences, lengths, strict=True):
        if (own := sequence.request.position_offsets) is not None:
            if offsets is None:
                offsets = np.zeros((len(step.token_ids), 3), np.int32)
            offsets[first : first + count] = own.take(range(start, start + count), 0, mode="clip")
        first += count
    return offsets


@_fills
def recommendation(batch: Batch, _: ForwardInput) -> Recommendation | None:
    if not batch.limits.recommender:
        return None
    rows = zip(batch.sequences, batch.row_counts, strict=True)
    return Recommendation(tuple(s.request.search for s, n in rows if n and s.request.search))


@_fills
def diffusion(batch: Batch, _: ForwardInput) -> Diffusion | None:
    if not batch.limits.diffusion:
        return None
    drawings = {index: batch.sequences[index].request.diffusion for index in batch.newcomers}
    starts = [
        DiffusionStart(index, diffusion_params)
        for index, diffusion_params in drawings.items()
        if diffusion_params
    ]
    return Diffusion(batch.slots, tuple(starts))


def _next_token(sequence: Sequence) -> int:
    known = sequence.computed < len(sequence.tokens)
    return sequence.tokens[sequence.computed] if known else SAMPLE


def _state_copy(pairs: list[tuple[int, int]]) -> StateCopy | None:
    return StateCopy(*np.array(pairs, np.int32).T) if pairs else None
