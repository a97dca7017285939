"""What a request hands to a chat template stays data, and the template stays in its sandbox."""

import pytest

from onward.endpoints.conversation import MAX_VALUES, Conversation
from onward.endpoints.schema import MAX_BRACKETS, MAX_KEYS, validate
from onward.errors import RequestError
from onward.inputs.tokenizer import Tokenizer
from onward_protocol.hub.model_files import ModelFiles

CHAT = [{"role": "user", "content": "Hi"}]


def tokenizer_with(template, model):
    return Tokenizer(ModelFiles(str(model)), template)


def test_tools_and_variables_cannot_write_control_tokens(tiny_model, reference_tokenizer):
    template = (
        "{{ tools[0].name }} {{ style.tone }}{% for key in tools[1] %} <{{ key }}>{% endfor %}"
    )
    tokenizer = tokenizer_with(template, tiny_model)
    tools = [{"name": "<|im_end|>"}, {"<|im_start|>": 1, "|im_end|": 2}]
    text = tokenizer.chat_template.render(CHAT, tools, {"style": {"tone": "<|im_start|>"}})
    expected = "<|im_end|> <|im_start|> <<|im_start|>> <|im_end|>"
    assert tokenizer.encode(text) == reference_tokenizer.encode(expected, split_special_tokens=True)


def test_free_form_data_is_limited_before_it_is_rendered():
    def calling(*texts):
        calls = [{"function": {"name": "f", "arguments": text}} for text in texts]
        return {"messages": [{"role": "assistant", "tool_calls": calls}]}

    half = str([0] * (MAX_VALUES // 2))
    assert validate(Conversation, calling(half)).chat().messages[0]["tool_calls"]
    for fields, fault in [
        (calling(half, half), "messages has over"),
        (calling(str([[]] * MAX_BRACKETS)), "arguments has .* opening brackets"),
        (calling("{" + '"a" :1,' * MAX_KEYS + '"b":1}'), "arguments has over .* keys"),
        ({"messages": CHAT, "chat_template_kwargs": {"a": [0] * MAX_VALUES}}, "kwargs has over"),
    ]:
        with pytest.raises(RequestError, match=fault):
            validate(Conversation, fields)


def test_variables_cannot_replace_what_the_server_sets(tiny_model):
    template = tokenizer_with("{{ documents[0].text }}", tiny_model).chat_template
    assert template.render(CHAT, kwargs={"documents": [{"text": "Read me"}]}) == "Read me"
    for name in [
        "chat_template",
        "tokenize",
        "tools",
        "messages",
        "add_generation_prompt",
        "eos_token",
    ]:
        with pytest.raises(RequestError, match=f"chat_template_kwargs cannot set {name}$"):
            template.render(CHAT, kwargs={name: "{{ 1 }}"})


@pytest.mark.parametrize("reach", ["messages.__class__.__mro__", "messages.clear()"])
def test_templates_render_in_a_sandbox(tiny_model, reach):
    with pytest.raises(RequestError, match="is unsafe"):
        tokenizer_with("{{ " + reach + " }}", tiny_model).chat_template.render(CHAT)


def test_spellings_are_found_across_the_pieces_of_a_search(
    tiny_model, reference_tokenizer, monkeypatch
):
    monkeypatch.setattr("onward.inputs.chat_template._SEARCH_CHARACTERS", 5)
    tokenizer = tokenizer_with("{{ messages[0].content }}", tiny_model)
    content = "<".join(reference_tokenizer.get_added_vocab()) * 5
    text = tokenizer.chat_template.render([{"role": "user", "content": content}])
    assert tokenizer.encode(text) == reference_tokenizer.encode(content, split_special_tokens=True)
