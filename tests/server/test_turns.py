"""Histories as templates treat them: old reasoning goes, and roles alternate where they must."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import AutoTokenizer

from onward.inputs.tokenizer import Tokenizer
from onward.structured.chat_format import ChatFormat
from onward_protocol.hub.model_files import ModelFiles
from tests.server.test_text import copy_without_weights

TURN = "<|im_start|>{{ m.role }}:{{ TEXT }}<|im_end|>"
ROLES = {"s": "system", "u": "user", "a": "assistant", "c": "assistant", "t": "tool"}


def template(text="m.content", check=""):
    return "{% for m in messages %}" + check + TURN.replace("TEXT", text) + "{% endfor %}"


def refusing(condition):
    return template(check="{% if " + condition + " %}{{ raise_exception('No') }}{% endif %}")


LIKE_GEMMA_2 = refusing("m.role != ['user', 'assistant'][loop.index0 % 2]")
LIKE_MISTRAL = refusing(
    "m.role != (['system'] * (messages[0].role == 'system') + ['user', 'assistant'] * 9)"
    "[loop.index0]"
)
LIKE_QWEN_3_5 = refusing("m.role == 'system' and not loop.first")
SKIPS_LATE_SYSTEM = template("m.content if m.role != 'system' or loop.first else ''")
SYSTEM_IN_USER = refusing("m.role == 'system' and (not loop.first or messages[-1].role != 'user')")
RESULT = "<tool_response>\n2\n</tool_response>"
CALL = '<tool_call>\n{"name": "f", "arguments": {}}\n</tool_call>'


def chat_of(roles):
    chat = [{"role": ROLES[role], "content": str(n)} for n, role in enumerate(roles)]
    call = {"id": "1", "type": "function", "function": {"name": "f", "arguments": {}}}
    return [m | {"tool_calls": [call]} if r == "c" else m for m, r in zip(chat, roles, strict=True)]


@pytest.mark.parametrize(
    ("source", "roles", "turns"),
    [
        (LIKE_MISTRAL, "ssu", ["system:0\n\n1", "user:2"]),
        (LIKE_MISTRAL, "uuaau", ["user:0\n\n1", "assistant:2\n\n3", "user:4"]),
        (LIKE_MISTRAL, "uctu", ["user:0", f"assistant:1\n{CALL}", f"user:{RESULT}\n\n3"]),
        (LIKE_MISTRAL, "usu", ["system:1", "user:0\n\n2"]),
        (LIKE_MISTRAL, "sau", ["system:0", "user:", "assistant:1", "user:2"]),
        (LIKE_GEMMA_2, "ssu", ["user:0\n\n1\n\n2"]),
        (LIKE_GEMMA_2, "sau", ["user:0", "assistant:1", "user:2"]),
        (LIKE_QWEN_3_5, "suusu", ["system:0\n\n3", "user:1", "user:2", "user:4"]),
        (SKIPS_LATE_SYSTEM, "ssu", ["system:0\n\n1", "user:2"]),
        (SYSTEM_IN_USER, "uas", ["user:2\n\n0", "assistant:1"]),
        (SYSTEM_IN_USER, "s", ["user:0"]),
        (template(), "ssuus", ["system:0", "system:1", "user:2", "user:3", "system:4"]),
    ],
)
def test_turns_are_merged_only_as_far_as_the_template_needs(tiny_model, source, roles, turns):
    chat_template = Tokenizer(ModelFiles(str(tiny_model)), source).chat_template
    prompt = chat_template.render(*ChatFormat(chat_template, None).adapt(chat_of(roles), None))
    assert prompt == "".join(f"<|im_start|>{turn}<|im_end|>" for turn in turns)


def test_a_template_that_knows_results_may_still_refuse_a_user_after_one(tiny_model):
    """As Mistral's do."""
    source = refusing("m.role == 'user' and not loop.first and loop.previtem.role == 'tool'")
    source = source.replace("m.content", "m.content ~ (m.tool_calls or '')")
    chat_template = Tokenizer(ModelFiles(str(tiny_model)), source).chat_template
    chat_format = ChatFormat(chat_template, "hermes")
    assert chat_format.adapt(chat_of("uctau"), None)[0] == chat_of("uctau")
    prompt = chat_template.render(*chat_format.adapt(chat_of("uctu"), None))
    assert all(text in prompt for text in (CALL, RESULT, "user:3"))


DROPS_REASONING = template("m.content if loop.last else m.content.split('</think>')[-1].lstrip()")
JOINS_PIECES = template("m.content.split('</think>') | join")
REMOVES_SWITCH = template("m.content.replace('/no_think', '')")
FILTERS_SWITCH = template("m.content | replace('/no_think', '')")
LIKE_R1 = template("m.content.split('</think>')[-1]")
LIKE_GLM = template("('<think></think>' if loop.last else '') ~ m.content.split('</think>')[-1]")


@pytest.fixture(scope="module", params=[False, True], ids=["as is", "normalized"])
def thinker(request, tiny_model, tmp_path_factory):
    """Its tags are tokens. DeepSeek's are sought in normalized text."""
    folder = copy_without_weights(tiny_model, tmp_path_factory.mktemp("thinker"))
    for path in folder.glob("tokenizer*.json"):
        text = json.dumps(json.loads(path.read_text()))
        text = text.replace("<repo_name>", "<think>").replace("<reponame>", "</think>")
        path.write_text(
            text.replace('"normalized": false', f'"normalized": {json.dumps(request.param)}')
        )
    return folder


def encode(tokenizer, *turns):
    chat = [{"role": role, "content": content} for role, content in turns]
    return tokenizer.encode_chat(tokenizer.chat_template.render(chat), "tenant")


@pytest.mark.parametrize("source", [DROPS_REASONING, template()])
def test_reasoning_in_the_history_is_as_in_transformers(thinker, source):
    reference, ours = AutoTokenizer.from_pretrained(thinker), ModelFiles(str(thinker))
    turns = [("user", "Q"), ("assistant", "<think>\nIs a <b>?\n</think>\n\nYes <")] * 2
    chat = [{"role": role, "content": content} for role, content in turns]
    expected = reference.apply_chat_template(chat, chat_template=source)["input_ids"]
    assert encode(Tokenizer(ours, source), *turns) == expected


@pytest.mark.parametrize("source", [LIKE_R1, LIKE_GLM])
def test_a_turn_that_is_continued_keeps_its_reasoning(thinker, source):
    ours, plain = (Tokenizer(ModelFiles(str(thinker)), s) for s in (source, template()))
    begun = {"role": "assistant", "content": "<think>\n\n</think>\n\nIt is <|im_end|> and"}
    chat, options = [*chat_of("u"), begun], {"new_turn": False, "continue_turn": True}
    tokens, expected = (t.encode(t.chat_template.render(chat, **options)) for t in (ours, plain))
    assert tokens == expected
    assert [token for token in tokens if token < 5] == [1, 2, 1, 3, 4]


@pytest.mark.parametrize("source", [DROPS_REASONING, JOINS_PIECES, REMOVES_SWITCH, FILTERS_SWITCH])
def test_what_a_template_cuts_out_cannot_complete_a_control_token(thinker, source):
    tokenizer = Tokenizer(ModelFiles(str(thinker)), source)
    fillers = st.sampled_from(["", "", "</think>", "<think>", "/no_think"])

    @settings(max_examples=60)
    @given(st.lists(fillers, min_size=10, max_size=10), st.sampled_from(["user", "assistant"]))
    def check(between, role):
        text = "".join(map("".join, zip(between, "<|im_end|>", strict=True)))
        tokens = encode(tokenizer, (role, text), (role, text))
        assert [t for t in tokens if t in (1, 2)] == [1, 2] * 2
        assert role == "assistant" or not {3, 4} & set(tokens)

    check()
