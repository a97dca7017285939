"""Lets a model choose between calls and constrained content, as it would with no constraint.

One grammar for both would mask the prose that the model means to answer with, and leave it the
opening of a call as by far the likeliest token. So a choice first runs with no constraint, unseen,
until it shows what it means to do. It then starts again, with the grammar for that alone.
"""

from dataclasses import dataclass, replace

import numpy as np

from onward.generation.choice import Choice
from onward.generation.generation import Generation, Plan
from onward.generation.logprobs import Score
from onward.generation.served_model import ServedModel
from onward.inputs.tokenizer import Tokenizer
from onward.structured.chat_format import OutputSpec
from onward.structured.formats import TOOL_FORMATS
from onward.structured.parser import OutputParser
from onward_protocol.guidance import LogitsProcessors
from onward_protocol.requests import Submit

MOST_LOOKAHEAD_TOKENS = 128
"""A model may say a few sentences before it calls. Prose that is longer is an answer."""


@dataclass(frozen=True, slots=True)
class Undecided(Generation):
    """Its own rules are those for content."""

    free_form: OutputSpec
    free_rules: LogitsProcessors
    call_rules: LogitsProcessors


async def with_lookahead(model: ServedModel, plan: Plan, form: OutputSpec, tenant: str) -> Plan:
    """The plan of a chat, which is changed only if it leaves the model that choice."""
    [generation], use = plan.generations, form.tool_use
    if not (form.constraint and use and not use.required and (rules := generation.rules)):
        return plan

    async def rules_for(form: OutputSpec) -> LogitsProcessors:
        grammar = await model.grammars.compile(form, tenant)
        return replace(rules, grammar=np.frombuffer(grammar, np.uint8))

    free_form = replace(form, constraint=None)
    # Only strict functions are held to their schemas, as when the model is free to call.
    loose = {"additionalProperties": True}
    functions = [f if f.strict else replace(f, parameters=loose) for f in use.functions]
    calling = replace(use, functions=functions, required=True)
    call_rules = await rules_for(replace(free_form, tool_use=calling))
    free_rules = replace(rules, grammar=None)
    if form.thinking != "never":  # Reasoning is kept, so the other grammars must accept it.
        free_rules = await rules_for(free_form)
    own = generation.prompt, generation.sampling, rules, generation.text
    return replace(plan, generations=[Undecided(*own, free_form, free_rules, call_rules)])


def create_choice(index: int, generation: Generation, tokenizer: Tokenizer) -> Choice:
    if isinstance(generation, Undecided):
        return LookingChoice(index, generation, tokenizer)
    return Choice(index, generation, tokenizer)


class LookingChoice(Choice):
    """While it looks ahead, only reasoning is added to the answer."""

    def __init__(self, index: int, generation: Undecided, tokenizer: Tokenizer) -> None:
        super().__init__(index, generation, tokenizer)
        self.starts_again = False
        """Whether its sequence is to be dropped, for another `job`."""
        self._undecided = generation
        self._parser = OutputParser(generation.free_form)
        self._rules: LogitsProcessors | None = None
        """Once it has decided."""
        self._kept: list[int] = []
        self._held: list[tuple[int, Score | None]] = []

    def job(self, draw: int) -> Submit | None:
        self.starts_again = False
        if not ((job := super().job(draw)) and job.sampling):
            return job
        return replace(
            job,
            prompt=np.append(job.prompt, np.array(self._kept, np.int32)),
            first_row=job.first_row + len(self._kept),
            sampling=replace(job.sampling, max_tokens=job.sampling.max_tokens - len(self._kept)),
            logits_processors=self._rules or self._undecided.free_rules,
        )

    def add(self, token: int, score: Score | None) -> None:
        if self.starts_again:
            return
        if self._rules:
            super().add(token, score)
            return
        self._held.append((token, score))
        is_stop = token in self.generation.sampling.stop_token_ids
        if not is_stop:
            self._parser.add(self._tokenizer.token_bytes(token).decode(errors="replace"))
        if self._parser.is_thinking:
            self._keep_held()
        elif is_stop or self._parser.called or len(self._held) == MOST_LOOKAHEAD_TOKENS:
            self._decide()

    def finish(self, reason: str) -> None:
        if self._held:
            self._decide()
        if not self.starts_again:
            super().finish(reason)

    def _keep_held(self) -> None:
        held, self._held = self._held, []
        for token, score in held:
            if not self.finish_reason:
                self._kept.append(token)
                super().add(token, score)

    def _decide(self) -> None:
        parser, undecided = self._parser, self._undecided
        # Where calls need no opener, any JSON looks like one until it has ended.
        has_opened = parser.in_call and not TOOL_FORMATS[undecided.free_form.tool_format].bare
        self._rules = undecided.call_rules if parser.called or has_opened else undecided.rules
        self._held, self.starts_again = [], True
