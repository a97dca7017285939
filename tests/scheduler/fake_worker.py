"""A worker whose KV cache holds, in each slot, the tokens that led up to it."""

import zlib

import numpy as np

from onward_protocol.forward import PENDING, ForwardOutput, validate
from onward_protocol.limits import WorkerInfo
from onward_protocol.requests import Finish, Progress, RequestFailure, Submit
from onward_protocol.sampling import DEFERRED, NOT_FINITE, SAMPLE, Logprobs, SamplerSettings

VOCAB_SIZE = 6
POISON = 5
"""A context that ends in this token has no finite logits. It is never sampled."""


def limits(**changes):
    sizes = {
        "vocab_size": VOCAB_SIZE,
        "max_model_len": 256,
        "block_size": 4,
        "num_blocks": 200,
        "resident_blocks": 200,
        "max_num_seqs": 8,
        "max_num_batched_tokens": 256,
        "max_logit_rows": 256,
    }
    return WorkerInfo(**sizes | changes)


def generate(request_id, prompt, max_tokens, first_row=None, seed=0, **sampling):
    first_row = len(prompt) - 1 if first_row is None else first_row
    params = SamplerSettings(max_tokens, seed, **sampling)
    return Submit(np.array(prompt, np.int32), first_row, params, request_id=request_id)


def logits(request_id, prompt, first_row):
    return Submit(np.array(prompt, np.int32), first_row, None, request_id=request_id)


def fingerprint(context):
    """Stands for a row of logits. Small enough for float32 to hold exactly."""
    return zlib.crc32(repr(tuple(context)).encode()) >> 8


def sample(context, seed):
    return (fingerprint(context) + seed) % 3


def undisturbed(request):
    """The rows, as (token, fingerprint), and the ending of a request served with no cache."""
    tokens, params = request.prompt.tolist(), request.sampling
    if params is None:
        ends = range(request.first_row + 1, len(tokens) + 1)
        return [(None, fingerprint(tokens[:end])) for end in ends], Finish.LENGTH
    rows = []
    for end in range(request.first_row + 1, len(tokens) + params.max_tokens):
        if tokens[end - 1] == POISON:
            return rows, None
        if end == len(tokens):
            tokens.append(sample(tokens, params.seed))
        rows.append((tokens[end], fingerprint(tokens[:end])))
        if end >= len(request.prompt) and tokens[end] in params.stop_token_ids:
            return rows, Finish.STOP
    return rows, Finish.LENGTH


class Inbox:
    """Collects reports as the server does. An ending is a Finish or a failure's reason."""

    def __init__(self):
        self.rows, self.endings = {}, {}

    def take(self, reports):
        for report in reports:
            if isinstance(report, Progress):
                self._take_progress(report)
            elif isinstance(report, RequestFailure):
                assert report.request_id not in self.endings
                self.endings[report.request_id] = report.reason

    def outcome(self, request):
        return self.rows.get(request.request_id, []), self.endings.get(request.request_id)

    def _take_progress(self, progress):
        output = progress.output
        if output.logits is not None:
            rows = [(None, int(row[0])) for row in output.logits]
        elif len(output.tokens):
            rows = list(zip(output.tokens.tolist(), output.logprobs.chosen.tolist(), strict=True))
        else:
            rows = []
        assert progress.row_counts.sum() == len(rows)
        entries = zip(progress.request_ids, progress.row_counts, progress.finish, strict=True)
        for request_id, count, finish in entries:
            assert count or finish
            own, rows = rows[:count], rows[count:]
            if request_id in self.endings:
                assert not finish
                continue
            self.rows.setdefault(request_id, []).extend(own)
            if finish:
                self.endings[request_id] = Finish(finish)


class FakeWorker:
    def __init__(self, info):
        self.info = info
        self.cache = np.full((info.num_blocks, info.block_size), None, object)
        self.sampled = {}
        self.defers = lambda: False

    def run(self, batch):
        validate(batch, self.info)
        return self.compute(batch)

    def compute(self, batch):
        if batch.block_copy is not None:
            self.cache[batch.block_copy.destinations] = self.cache[batch.block_copy.sources]
        contexts = self._write(batch)
        rows = []
        for index, context in enumerate(contexts):
            for position in range(len(context)):
                held = self.cache[self._place(batch, index, position)]
                assert held == context[: position + 1], "attention reads another context's KV"
            ends = range(len(context) - batch.logit_rows[index] + 1, len(context) + 1)
            rows += [(index, context[:end]) for end in ends]
        prints = np.array([fingerprint(context) for _, context in rows], np.float32)
        if batch.logits_only:
            return ForwardOutput(batch.meta.batch_id, logits=prints[:, None])
        tokens = batch.sampling.targets.copy()
        for row, (index, context) in enumerate(rows):
            if tokens[row] == SAMPLE:
                token = sample(context, int(batch.sampling.seed[index]))
                tokens[row] = DEFERRED if self.defers() else token
                self.sampled[batch.sampling.slots[index]] = max(int(tokens[row]), 0)
            if context[-1] == POISON:
                tokens[row] = NOT_FINITE
        none = np.zeros((len(rows), 0))
        logprobs = Logprobs(prints, none.astype(np.int32), none.astype(np.float32))
        return ForwardOutput(batch.meta.batch_id, tokens=tokens, logprobs=logprobs)

    def _write(self, batch):
        contexts, written = [], {}
        tokens = iter(zip(batch.token_ids.tolist(), batch.positions.tolist(), strict=True))
        for index, cached in enumerate(batch.attention.cached_lens):
            context = self.cache[self._place(batch, index, cached - 1)] if cached else ()
            assert context is not None, "attention reads KV that nothing wrote"
            for _ in range(batch.attention.query_lens[index]):
                token, position = next(tokens)
                assert position == len(context)
                if token == PENDING:
                    token = self.sampled[batch.sampling.slots[index]]
                context += (token,)
                place = self._place(batch, index, position)
                assert written.setdefault(place, context) == context, "two writes disagree"
                self.cache[place] = context
            contexts.append(context)
        return contexts

    def _place(self, batch, index, position):
        page, offset = divmod(position, self.info.block_size)
        return batch.attention.block_tables[index, page], offset
