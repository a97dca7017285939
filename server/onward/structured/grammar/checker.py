"""The process that builds and checks grammars: an output spec on each line in, a result out.

A hostile grammar can take any time or memory, or overflow the stack. Here it ends only this
process, and so never reaches the worker.
"""

import json
import os
import re
import resource
import signal
import sys
from dataclasses import replace
from typing import Any

from llguidance import LLMatcher, LLTokenizer, TokenizerWrapper

from onward.errors import RequestError
from onward.structured.chat_format import Constraint, OutputSpec, ToolUse
from onward.structured.grammar.building import output_rule, sets_in
from onward.structured.grammar.compiler import MAX_MEMORY, MAX_SECONDS
from onward.structured.json_schema.strings import forget_patterns
from onward.structured.lark import Lark, Part
from onward.structured.tool_format import ToolSpec
from onward_protocol.guidance import MAX_GRAMMAR_BYTES

_STACK_BYTES = 2 << 20  # Less than a thread of the worker has.
_WITHIN_BRACKETS = r'"(?:\\.|[^"\\])*"|/(?:\\.|[^/\\])*/|[^\]"/\n]'
_RULE_OPTION = re.compile(
    rf"^[^:\n\[]*\[(?:{_WITHIN_BRACKETS})*\b(max_tokens|stop|temperature)\s*=", re.MULTILINE
)
"""These would override the request's sampling, or take back tokens that were sent."""


class _Bytes:
    """A vocabulary that can spell anything."""

    tokens = (*(bytes([byte]) for byte in range(256)), b"<end>")
    eos_token_id, bos_token_id, special_token_ids = 256, None, (256,)

    def __call__(self, text: bytes) -> list[int]:
        return list(text)


def checked_grammar(spec: OutputSpec) -> str:
    if spec.constraint and spec.must_call:  # It has no content to bind, but must still be valid.
        checked_grammar(replace(spec, tool_use=None))
    lark = Lark(spec.marker_ids)
    grammar = lark.finish(output_rule(lark, spec))
    if len(grammar.encode()) > MAX_GRAMMAR_BYTES:
        raise RequestError(f"the grammar would be over {MAX_GRAMMAR_BYTES} bytes")
    fault = LLMatcher.validate_grammar(grammar)
    for part in lark.parts:
        if fault or "lark_grammar" in part.definition:
            _check_alone(part)
    if fault:
        raise RequestError(f"the grammar is invalid: {_summary(fault)}")
    return grammar


def _check_alone(part: Part) -> None:
    if option := _RULE_OPTION.search(part.definition.get("lark_grammar", "")):
        raise part.refusal(f"the rule option {option[1]} is not supported")
    tokenizer = LLTokenizer(TokenizerWrapper(_Bytes()), slices=[])
    matcher = LLMatcher(tokenizer, json.dumps({"grammars": [part.definition]}), log_level=0)
    matcher.compute_bitmask()
    if fault := matcher.get_error():
        raise part.refusal("no text can match" if "NoExtension" in fault[:20] else _summary(fault))


def _summary(fault: str) -> str:
    """Without llguidance's copy of the grammar, and its state."""
    cause = " ".join(re.split(r"\n +\d+ \| |\n<state>", fault)[0].split())
    return cause if len(cause) < 240 else f"{cause[:120]} ... {cause[-120:]}"


def _read_spec(fields: dict[str, Any]) -> OutputSpec:
    if constraint := fields["constraint"]:
        fields["constraint"] = Constraint(**constraint)
    if use := fields["tool_use"]:
        fields["tool_use"] = ToolUse(
            **use | {"functions": [ToolSpec(**f) for f in use["functions"]]}
        )
    return OutputSpec(**fields)


def verdict(line: str) -> dict[str, str | None]:
    forget_patterns()
    try:
        fields = json.loads(line)
        if "sets_in" in fields:
            return {"sets": json.dumps(sets_in(_read_spec(fields["sets_in"])))}
        return {"grammar": checked_grammar(_read_spec(fields))}
    except RequestError as error:
        return {"message": str(error), "param": error.param}
    except (RecursionError, MemoryError):
        return {"message": "the grammar is too large or nested too deeply", "param": None}
    except (TypeError, ValueError, AttributeError) as error:
        return {"message": f"the schema is malformed: {error}", "param": None}


if __name__ == "__main__":
    os.nice(10)  # Streams come first.
    for limit, size in {"DATA": MAX_MEMORY, "STACK": _STACK_BYTES, "CORE": 0}.items():
        resource.setrlimit(getattr(resource, f"RLIMIT_{limit}"), (size, size))
    for line in sys.stdin:
        # The signal ends the process. It counts CPU time, so load cannot change a verdict.
        signal.setitimer(signal.ITIMER_PROF, MAX_SECONDS)
        print(json.dumps(verdict(line)), flush=True)
