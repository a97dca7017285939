"""One request's tokens, and how far the worker has got with them."""

from array import array

import numpy as np

from onward_protocol.control import WorkerInfo
from onward_protocol.embedding_validation import check_prompt_media
from onward_protocol.errors import ProtocolError
from onward_protocol.forward import MAX_LOGPROBS, NO_LOGPROBS, Selection
from onward_protocol.requests import Submit
from onward_protocol.validation import check_rules, check_selection
from onward_scheduler.media import PromptMedia
from onward_scheduler.prefix_cache import Block, Tokens


class Sequence:
    """The row at position p holds the logits for token p + 1. Every counter is a position."""

    def __init__(self, request: Submit, arrival: int, root: Block) -> None:
        self.id, self.tenant = request.request_id, request.tenant
        self.rank = (request.priority, arrival)
        self.root = root
        """Of the prefix cache that it may use."""
        self.rules, self.query = request.rules, request.query
        has_media = request.media or request.position_offsets is not None
        self.media = PromptMedia(request) if has_media else None
        self.second_text = request.second_text
        self.sampling = sampling = request.sampling
        self.logits_only = sampling is None
        self.stop_tokens = frozenset(() if sampling is None else sampling.stop_token_ids)
        self.tokens: Tokens = array("i", request.prompt.tobytes())
        """The prompt, then each generated token once the worker has reported it."""
        self.end = len(self.tokens) + (0 if sampling is None else sampling.max_tokens - 1)
        """The last row is just below this. The last generated token is never computed."""
        self.computed = 0
        """Keys and values below this are written, or will be by a batch in flight."""
        self.published = 0
        """Tokens below this have been offered to the prefix cache."""
        self.next_row = request.first_row
        """Rows below this are unwanted, delivered or in flight."""
        self.delivered = request.first_row
        self.blocks: list[Block] = []
        self.slot = 0
        """Its own only while it holds blocks."""
        self.save_points: list[int] = []
        """Where its chunks must end, for its recurrent state to be saved."""
        self.resumed = False
        self.ended = False

    @property
    def is_streaming(self) -> bool:
        """Whether it has been read, and has tokens still to come."""
        return len(self.tokens) - 1 <= self.computed and self.delivered < self.end - 1

    @property
    def state_id(self) -> int:
        return 1 + self.slot

    def contents(self, start: int, stop: int) -> Tokens:
        """What the prefix cache knows these positions by."""
        tokens = self.tokens[start:stop]
        return tokens if self.media is None else self.media.overlay(tokens, start)


def check_request(request: Submit, limits: WorkerInfo) -> None:
    """Raise ProtocolError for a request that would make the worker refuse a whole batch."""
    prompt, sampling = request.prompt, request.sampling
    if not len(prompt):
        raise ProtocolError("the prompt is empty")
    ranges: list[tuple[str, float, float, float]] = [
        ("a prompt token", int(prompt.min()), 0, limits.vocab_size - 1),
        ("a prompt token", int(prompt.max()), 0, limits.vocab_size - 1),
        ("the prompt's length", len(prompt), 1, limits.max_model_len),
        ("first_row", request.first_row, 0, len(prompt) - 1),
    ]
    if sampling is not None:
        ranges += [
            ("max_tokens", sampling.max_tokens, 0, limits.max_model_len - len(prompt)),
            ("seed", sampling.seed, -(2**63), 2**63 - 1),
            ("temperature", sampling.temperature, 0, float(np.finfo(np.float32).max)),
            ("top_k", sampling.top_k, 0, 2**31 - 1),
            ("top_p", sampling.top_p, 0, 1),
            ("min_p", sampling.min_p, 0, 1),
            ("num_logprobs", sampling.num_logprobs, NO_LOGPROBS, MAX_LOGPROBS),
        ]
    for name, value, low, high in ranges:
        if not low <= value <= high:
            raise ProtocolError(f"{name} is {value}, outside {low} to {high}")
    if (request.rules if sampling is None else request.query) is not None:
        raise ProtocolError("rules need sampling, and a logit query excludes it")
    if limits.pooling and (sampling or request.query or request.first_row < len(prompt) - 1):
        raise ProtocolError("this model answers a text with one vector, and has no logits")
    check_prompt_media(request, limits)
    if request.rules is not None:
        check_rules(request.rules, limits)
    if (query := request.query) is not None:
        rows = len(prompt) - request.first_row
        check_selection(Selection(np.full(rows, query.top_k), query.picks[-rows:]), rows, limits)
