"""Lets a model choose between calls and constrained content, as it would with no constraint.

One grammar for both would mask the prose that the model means to answer with, and leave it the
opening of a call as by far the likeliest token. So a choice first runs with no constraint, unseen,
until it shows what it means to do. It then restarts, with the grammar for that alone.
"""

from dataclasses import dataclass, replace

import numpy as np

from onward.generation.events import FinishReason
from onward.generation.generation import Choice, OutputOptions
from onward.generation.logprobs import Score
from onward.inputs.prompt import Prompt
from onward.inputs.tokenizer import Tokenizer
from onward.structured.chat_format import OutputSpec
from onward.structured.formats import TOOL_FORMATS
from onward.structured.grammar.compiler import GrammarCompiler
from onward.structured.parser import OutputParser
from onward_protocol.requests import Submit
from onward_protocol.sampling import SamplerSettings

MAX_LOOKAHEAD_TOKENS = 128
"""A model may say a few sentences before it calls. Prose that is longer is content."""


@dataclass(frozen=True, slots=True)
class LookaheadGrammars:
    free: bytes
    """While it looks ahead. Empty unless the model can reason."""
    calls: bytes
    content: bytes


async def compile_lookahead(
    compiler: GrammarCompiler, spec: OutputSpec, content: bytes, tenant: str
) -> LookaheadGrammars | None:
    """None unless the spec leaves the model that choice. `content` is its own grammar."""
    use = spec.tool_use
    if not (spec.constraint and use and not use.required):
        return None
    free_spec = replace(spec, constraint=None)
    # Only strict functions are held to their schemas, as when the model is free to call.
    loose = {"additionalProperties": True}
    functions = [f if f.strict else replace(f, parameters=loose) for f in use.functions]
    must_call = replace(use, functions=functions, required=True)
    calls = await compiler.compile(replace(free_spec, tool_use=must_call), tenant)
    # Reasoning is kept, so the other grammars must accept it.
    free = b"" if spec.thinking == "never" else await compiler.compile(free_spec, tenant)
    return LookaheadGrammars(free, calls, content)


class LookaheadChoice(Choice):
    """While it looks ahead, only reasoning is added to the output."""

    def __init__(
        self,
        grammars: LookaheadGrammars,
        index: int,
        prompt: Prompt,
        sampling: SamplerSettings,
        options: OutputOptions,
        tokenizer: Tokenizer,
    ) -> None:
        super().__init__(index, prompt, sampling, options, tokenizer)
        self._grammars, self._grammar, self._has_decided = grammars, grammars.free, False
        self._scout = OutputParser(replace(options.spec, constraint=None))
        self._kept: list[int] = []
        self._held: list[tuple[int, Score | None]] = []

    def adapt(self, submit: Submit) -> Submit:
        self.restarts = False
        submit, kept = super().adapt(submit), len(self._kept)
        sampling, processors = submit.sampling, submit.logits_processors
        assert sampling is not None
        assert processors is not None
        grammar = np.frombuffer(self._grammar, np.uint8) if self._grammar else None
        return replace(
            submit,
            prompt=np.append(submit.prompt, np.array(self._kept, np.int32)),
            first_row=submit.first_row + kept,
            sampling=replace(sampling, max_tokens=sampling.max_tokens - kept),
            logits_processors=replace(processors, grammar=grammar),
        )

    def add(self, token: int, score: Score | None) -> None:
        if self.restarts:
            return
        if self._has_decided:
            super().add(token, score)
            return
        self._held.append((token, score))
        is_stop = token in self._sampling.stop_token_ids
        if not is_stop:
            self._scout.add(self._tokenizer.token_bytes(token).decode(errors="replace"))
        if self._scout.is_thinking:
            self._keep_held()
        elif is_stop or self._scout.called or len(self._held) == MAX_LOOKAHEAD_TOKENS:
            self._decide()

    def finish(self, reason: FinishReason) -> None:
        if self._held:
            self._decide()
        if not self.restarts:
            super().finish(reason)

    def _keep_held(self) -> None:
        held, self._held = self._held, []
        for token, score in held:
            if not self.finish_reason:
                self._kept.append(token)
                super().add(token, score)

    def _decide(self) -> None:
        # Where calls need no opener, any JSON looks like one until it has ended.
        has_opened = self._scout.in_call and not TOOL_FORMATS[self._options.spec.tool_format].bare
        calls = self._scout.called or has_opened
        self._grammar = self._grammars.calls if calls else self._grammars.content
        self._held, self._has_decided, self.restarts = [], True, True
