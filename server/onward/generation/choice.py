"""One choice as it grows: from the engine's rows to text, logprobs and a finish reason."""

import hashlib
from dataclasses import replace

from onward.engine.request import Rows
from onward.generation.generation import Delta, Generation, ScoredToken, submit_of
from onward.generation.logprobs import PromptLogprobs, Score, read_score
from onward.inputs.prompt import Prompt
from onward.inputs.tokenizer import Detokenizer, Tokenizer
from onward.structured.parser import OutputParser
from onward_protocol.requests import Submit
from onward_protocol.sampling import NO_LOGPROBS


class Choice:
    def __init__(self, index: int, generation: Generation, tokenizer: Tokenizer) -> None:
        self.index, self.generation = index, generation
        self.generated = 0
        self.finish_reason: str | None = None
        self._tokenizer, self._options = tokenizer, generation.text
        self._num_logprobs = self._options.num_logprobs
        special = tokenizer.special_ids if self._options.skip_special_tokens else frozenset()
        self._hidden = special - self._options.markers if self._options.markers else special
        self._detokenizer = Detokenizer(include_stop=self._options.include_stop)
        calls = self._options.calls
        self._call_finder = OutputParser(calls) if calls and self._options.stops else None
        self._texts: list[str] = []
        self._token_ids: list[int] = []
        self._scores: list[ScoredToken] = []
        self._unscored_offsets: list[int] = []
        """Of the prompt tokens whose rows are still to come, last first."""
        self._prompt_length = 0
        length, alternatives = len(generation.prompt.token_ids), self._options.num_prompt_logprobs
        self._prompt_logprobs = None
        if alternatives != NO_LOGPROBS:
            self._prompt_logprobs = PromptLogprobs(length, alternatives, tokenizer.token_bytes)
        if self._options.echo:
            self._echo(generation.prompt)
        is_scored = self._unscored_offsets or self._prompt_logprobs
        self._prompt_rows = length - 1 if is_scored else 0
        """How many are still to come."""

    def job(self, draw: int) -> Submit | None:
        """None if the model is not needed. Each `draw` from one prompt has its own noise."""
        prompt, sampling = self.generation.prompt, self.generation.sampling
        if not (sampling.max_tokens or self._prompt_rows):
            return None
        if draw:  # Not seed + draw, or requests with neighbouring seeds would share choices.
            digest = hashlib.sha256(b"%d %d" % (sampling.seed, draw)).digest()
            sampling = replace(sampling, seed=int.from_bytes(digest[:8], signed=True))
        first_row = len(prompt.token_ids) - 1 - self._prompt_rows
        return submit_of(prompt, [], first_row, sampling, self.generation.rules)

    def advance(self, rows: Rows) -> None:
        _, output, span, finish = rows
        assert output.tokens is not None
        for row in span:
            token, score = output.tokens.item(row), None
            if self._num_logprobs != NO_LOGPROBS:
                score = read_score(output, row, self._num_logprobs)
            if self._prompt_rows:
                self._prompt_rows -= 1
                if score and self._unscored_offsets:
                    self._record(token, score, self._unscored_offsets.pop())
                if self._prompt_logprobs and output.logprobs:
                    self._prompt_logprobs.add(token, output.logprobs, row)
                continue
            self.add(token, score)
            if self.finish_reason:
                return
        if finish:
            self.finish("length")

    def add(self, token: int, score: Score | None) -> None:
        """A generated token, which finishes the choice if it is a stop token or ends a stop."""
        detokenizer = self._detokenizer
        if score and self._num_logprobs != NO_LOGPROBS:
            self._record(token, score, self._prompt_length + detokenizer.length)
        self.generated += 1
        self._token_ids.append(token)
        is_stop = token in self.generation.sampling.stop_token_ids
        if token not in self._hidden and (self._options.include_stop or not is_stop):
            piece = self._tokenizer.token_bytes(token)
            seeks = not self._is_in_call(piece) and self.generated > self._options.min_tokens
            detokenizer.stops = self._options.stops if seeks else ()
            self._texts.append(detokenizer.add(piece))
        if is_stop or detokenizer.stopped:
            self.finish("stop")

    def finish(self, reason: str) -> None:
        if not self._detokenizer.stopped:
            self._texts.append(self._detokenizer.add(b"", last=True))
        self.finish_reason = reason

    def take(self) -> Delta:
        """Whatever has been added since the last call."""
        text, token_ids, scores = "".join(self._texts), self._token_ids, self._scores
        self._texts, self._token_ids, self._scores = [], [], []
        reason = self.finish_reason
        prompt_logprobs = self._prompt_logprobs if reason else None
        return Delta(self.index, text, token_ids, scores, reason, self.generated, prompt_logprobs)

    def _is_in_call(self, piece: bytes) -> bool:
        if not (finder := self._call_finder):
            return False
        was_in_call = finder.in_call
        finder.add(piece.decode(errors="replace"))
        return was_in_call or finder.in_call

    def _echo(self, prompt: Prompt) -> None:
        pieces = [self._tokenizer.token_bytes(token) for token in prompt.token_ids]
        text = b"".join(pieces).decode(errors="replace") if prompt.text is None else prompt.text
        self._texts.append(text)
        self._prompt_length = len(text)
        if self._num_logprobs == NO_LOGPROBS:
            return
        detokenizer, ends = Detokenizer(), []
        for piece in pieces:
            detokenizer.add(piece)
            ends.append(detokenizer.length)
        # Whatever the tokenizer put before the text, such as BOS, takes no room in it.
        added = max(detokenizer.length - self._prompt_length, 0)
        self._unscored_offsets = [max(end - added, 0) for end in reversed(ends[:-1])]
        self._scores.append(ScoredToken(pieces[0], 0, None, []))

    def _record(self, token: int, score: Score, offset: int) -> None:
        token_bytes = self._tokenizer.token_bytes
        top = [(token_bytes(other), value) for other, value in score.top[: self._num_logprobs]]
        self._scores.append(ScoredToken(token_bytes(token), offset, score.logprob, top))
