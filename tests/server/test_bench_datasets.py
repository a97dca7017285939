"""Each record of a dataset is one request, and an ambiguous file names its fault."""

import csv
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from onward.cli.bench import dataset
from onward.cli.bench.dataset import read_prompts
from onward.cli.bench.prompts import as_text
from onward_protocol.errors import OnwardError

SYSTEM, HI, HELLO, WHY = [
    {"role": role, "content": text}
    for role, text in [("system", "Be"), ("user", "Hi"), ("assistant", "Hello"), ("user", "Why?")]
]


def read(folder, name, content, count=9):
    (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_prompts(folder / name, count)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("p.txt", "one é\ntwo\u2028lines\nunread"),
        ("p.txt", "\ufeffone é\r\n\r\n \t\r\ntwo\u2028lines \r\n"),
        ("p.txt", "one é\rtwo\u2028lines"),
        ("p.JSONL", '\ufeff{"prompt": "one é", "id": 1}\r\n\r\n{"prompt": "two\u2028lines"}'),
        ("p.json", '[\n "one é",\n {"Prompt": "two\u2028lines"}, unread'),
        ("p.jsonl", '{"body": {"prompt": "one é"}}\n{"body": {"prompt": "two\u2028lines"}}'),
        ("p.json", '[{"role": "Chef", "prompt": "one é"}, {"prompt": "two\u2028lines"}]'),
        ("p.jsonl", '{"prompt": "one é", "body": {}}\n{"prompt": "two\u2028lines"}'),
        ("p.csv", "kind,text\nprompt,one é\nconversation,two\u2028lines"),
        ("p.jsonl", '{"question": "one é", "answer": 1}\n{"question": "two\u2028lines"}'),
    ],
)
def test_prompt_files_as_people_save_them(tmp_path, name, content):
    assert read(tmp_path, name, content, 2) == ["one é", "two\u2028lines"]


@pytest.mark.parametrize(
    "content",
    [
        'prompt\n"one, é"\n"two\nlines"\n',
        'prompt\none, é\n"two\nlines"',
        'text\n"one, é"\n"two\nlines"',
        '\ufeffid;Prompt \r\n1;one, é\r\n;\r\n2;"two\r\nlines"\r\n',
        'My prompts,,\n\nid, prompt,\n1, "one, é",\nid,prompt,\n2,"two\nlines",\n',
        'sep=\t\nprompt\tanswer\none, é\t\n"two\nlines"\tyes\n',
    ],
)
def test_tables(tmp_path, content):
    assert read(tmp_path, "p.csv", content) == ["one, é", "two\nlines"]


def test_a_quoted_cell_keeps_its_indentation(tmp_path):
    assert read(tmp_path, "p.csv", 'id,prompt\n1,"    def f():\n"\n') == ["    def f():\n"]


texts = st.text(st.sampled_from('ab é,;|"\\[]{}\t\n'), min_size=1).filter(lambda t: t == t.strip())


@given(st.lists(texts, min_size=1, max_size=5), st.sampled_from(",;\t|"), st.booleans())
def test_what_the_csv_module_writes(tmp_path_factory, prompts, delimiter, numbered):
    with (path := tmp_path_factory.getbasetemp() / "p.csv").open("w", encoding="utf-8") as file:
        rows = enumerate(["prompt", *prompts])
        csv.writer(file, delimiter=delimiter).writerows(row[not numbered :] for row in rows)
    assert read_prompts(path, 9) == prompts


@given(st.lists(texts, min_size=1, max_size=5), st.sampled_from([None, 2]), st.integers(1, 40))
def test_json_wherever_its_chunks_end(tmp_path_factory, prompts, indent, chunk):
    records = [{"prompt": prompt} for prompt in prompts]
    lines = "\n".join(json.dumps(record, indent=indent) for record in records)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(dataset, "_CHUNK", chunk)
        for content in (json.dumps(records, indent=indent), lines):
            assert read(tmp_path_factory.getbasetemp(), "p.json", content) == prompts


def test_sharegpt_gives_each_first_question(tmp_path):
    def record(*turns):
        return {"id": "x", "conversations": [{"from": who, "value": text} for who, text in turns]}

    records = [
        record(("human", "Hi"), ("gpt", "Hello"), ("human", "Why?"), ("gpt", "So")),
        record(),
        record(("gpt", "Cut off")),
        record(("system", "Be"), ("gpt", "Cut off"), ("Human", "Why?")),
        record(("human", ""), ("gpt", "Hello")),
        record(("human", "Hi"), ("gpt", None), ("Alice", "Unread")),
    ]
    assert read(tmp_path, "p.json", json.dumps(records, indent=2)) == [[HI], [SYSTEM, WHY], [HI]]


def test_messages_are_sent_without_their_last_answer(tmp_path):
    chats, expected = [[SYSTEM, HI, HELLO, WHY, HELLO], [HI]], [[SYSTEM, HI, HELLO, WHY], [HI]]
    for records in (chats, [{"messages": chat} for chat in chats]):
        assert read(tmp_path, "p.json", json.dumps(records)) == expected
        assert read(tmp_path, "p.jsonl", "\n".join(map(json.dumps, records))) == expected
    cells = ['"' + json.dumps(chat).replace('"', '""') + '"' for chat in chats]
    assert read(tmp_path, "p.csv", "\n".join(["messages", *cells])) == expected
    assert list(map(as_text, expected)) == ["Be\n\nHi\n\nHello\n\nWhy?", "Hi"]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("p.txt", b"\n \n", "no prompts"),
        ("p.csv", b"prompt\n", "no prompts"),
        ("p.json", b"[]", "no prompts"),
        ("p.txt", "é".encode("latin-1"), "UTF-8"),
        ("p.txt", "a".encode("utf-16-le"), "UTF-8"),
        ("p.txt", b"a" * 51, "line 1 is longer"),
        ("p.txt", b" " * 51 + b"a", "line 1 is longer"),
        ("p.txt", b"id,prompt\n1,a", "line 1 looks like the header"),
        ("p.txt", b'{"prompt": "a"}', "line 1 looks like JSON"),
        ("p.txt", b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        ("p.jsonl", b'{"prompt": "a"}\n\n{"text": "b"}', "line 3 needs some text as its prompt"),
        ("p.json", b'[\n{"prompt": "a"},\n{"prompt": "b', "line 3 is not valid JSON"),
        ("p.json", b'["a"]\n["b"]', "line 1 is not valid JSON"),
        ("p.json", b'{"data": []}', "line 1 has no prompt.* only .*data"),
        ("p.json", b'{"messages": "a"}', "needs a list of messages"),
        ("p.json", b'{"messages": ["a"]}', "not a message with role and content"),
        ("p.json", b'[{"from": "me", "value": "a"}]', "unknown role 'me'"),
        ("p.json", b'{"messages": []}', "no message from a user"),
        ("p.csv", b"Why?\nHow?", "line 1 is 'Why.', not a header"),
        ("p.csv", b"instruction,input\na,b", "has instruction and input"),
        ("p.jsonl", b'{"instruction": "a", "context": "b"}', "has instruction and context"),
        ("p.csv", b"prompt,prompt\na,b", "two columns"),
        ("p.csv", b'id,prompt\n1,"a\nb"\n2,c, d', "line 4 has 3 cells, and the header 2"),
        ("p.csv", b"id,prompt\n1,two\nlines", "line 3 has 1 cells"),
        ("p.csv", b"id,prompt\n1,", "line 2 needs some text"),
        ("p.csv", b'prompt\n"a\nb', "line 2 is not valid CSV"),
    ],
)
def test_bad_prompt_files_name_the_cause(tmp_path, monkeypatch, name, content, message):
    monkeypatch.setattr(dataset, "MAX_RECORD_LENGTH", 50)
    with pytest.raises(OnwardError, match=message):
        read(tmp_path, name, content)
