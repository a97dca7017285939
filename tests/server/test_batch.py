"""`onward batch` gives each line one result, whatever interrupts it, and harms no other file."""

import json
import signal
from codecs import BOM_UTF8
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st
from openai.types import Completion
from openai.types.chat import ChatCompletion

from onward import OnwardError
from onward.endpoints.base import Failure
from onward.offline.batch import _model_version, run_batch
from onward.offline.batch_input import MAX_LINE_CHARACTERS, read_lines
from onward.offline.batch_output import open_results
from onward.options import ModelOptions
from tests.launch import Command, wait_for

NO_MODEL = ModelOptions("/no/such/model")


def request(custom_id, url="/v1/completions", **body):
    return json.dumps({"custom_id": custom_id, "method": "POST", "url": url, "body": body})


GOOD = [request(name, prompt=name) for name in "abc"]


@pytest.fixture
def source(tmp_path):
    (path := tmp_path / "in.jsonl").write_text("\n".join(GOOD))
    return path


@pytest.fixture
def target(tmp_path):
    return tmp_path / "out.jsonl"


def records(path):
    return [json.loads(line) for line in path.read_bytes().splitlines()]


def run_all(source, target, options=NO_MODEL):
    """As a finished run leaves it."""
    with open_results(target, lambda _: False, _model_version(options)) as results:
        for line, fault in read_lines(source, options):
            if not fault:
                results.add(line, b"{}")


@pytest.mark.slow
def test_interrupted_runs_lose_and_repeat_nothing(tiny_model, source, target):
    lines = [request(str(n), prompt=[n], max_tokens=50, ignore_eos=True) for n in range(60)]
    messages = [{"role": "user", "content": "Hi"}]
    chat = request("chat", "/v1/chat/completions", messages=messages, max_tokens=2)
    source.write_text("\n".join([chat, "oops", request("long", prompt=[5] * 9000), *lines]))
    target.touch()
    answers = set()

    def has_advanced():
        return target.read_text().count('"error":null') > len(answers) + 2

    for number, status in ((signal.SIGINT, 130), (signal.SIGKILL, -9), (None, 1)):
        with Command("batch", tiny_model, source, "-o", target, "--max-num-seqs", 2) as run:
            if number:
                wait_for(has_advanced, 300)
                run.process.send_signal(number)
            assert run.process.wait(300) == status
            assert run.output().startswith("onward: line 2: the line is not valid JSON")
            assert "Traceback" not in run.output()
        written = target.read_text().splitlines()
        assert answers < set(written)
        answers |= {line for line in written if '"error":null' in line and line.endswith('"}')}
        if number:
            target.write_text(target.read_text() + written[-1][:70])
    results = {record["custom_id"]: record for record in records(target)}
    assert len(results) == len(written) == len(lines) + 3
    assert results.pop(None)["error"]["line"] == 2
    assert results.pop("long")["error"]["code"] == "context_length_exceeded"
    assert ChatCompletion.model_validate(results.pop("chat")["response"]["body"]).choices
    for record in results.values():
        assert Completion.model_validate(record["response"]["body"]).usage.completion_tokens == 50


@given(st.data())
def test_an_output_cut_anywhere_keeps_its_whole_answers(tmp_path_factory, data):
    source, target = (tmp_path_factory.mktemp("cut") / name for name in ("in", "out"))
    source.write_text("\n".join(GOOD))
    first, second, third = (line for line, _ in read_lines(source, NO_MODEL))
    with open_results(target, lambda _: False, _model_version(NO_MODEL)) as results:
        results.add(first, '{"text":"é\u2028"}'.encode())
        results.add_failure(second, Failure(500, "lost"))
        results.add(third, b"{}")
    whole = target.read_bytes()
    cut = whole[: data.draw(st.integers(0, len(whole)))]
    target.write_bytes(cut)
    claimed = []
    version = _model_version(NO_MODEL)
    with open_results(target, lambda name: claimed.append(name) or True, version) as results:
        results.add(second, b"{}")
    kept = [line for line in whole.splitlines()[::2] if line in cut]
    assert target.read_bytes().splitlines()[:-1] == kept
    assert [record["id"] for record in records(target)] == [*claimed, second.id]
    assert list(target.parent.iterdir()) == [target]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("My requests", "not valid JSON"),
        ("[" * 10_000, "not valid JSON"),
        ("[1]", "must be a JSON object"),
        ('{"custom_id": "caf\udce9"}', "not UTF-8"),
        ("x" * (MAX_LINE_CHARACTERS + 5), "longer than"),
        (" " * (MAX_LINE_CHARACTERS + 5) + "x", "longer than"),
        (GOOD[0], "line 1 has the same custom_id"),
        (request(7, prompt="a"), "custom_id"),
        (request("x", "/v1/images", prompt="a"), "url must be"),
        (request("x", prompt="a").replace("POST", "GET"), "method must be POST"),
        (request("x", prompt="a", stream=True), "stream"),
        (request("x", prompt="a", temperature=9), "temperature"),
        (request("x", prompt="a", model="gpt-4o"), "--served-model-name"),
    ],
    ids=lambda text: ascii(text[:20]),
)
def test_a_bad_line_fails_alone_with_no_model(source, target, capsys, line, message):
    run_all(source, target)
    source.write_text("\n".join([GOOD[0], "", line, *GOOD[1:]]), errors="surrogateescape")
    with pytest.raises(OnwardError, match="1 of 4 requests failed"):
        run_batch(NO_MODEL, source, target)
    *answers, failure = records(target)
    assert [record["custom_id"] for record in answers] == list("abc")
    assert failure["error"]["line"] == 3
    assert message in failure["error"]["message"]
    assert f"line 3: {failure['error']['message']}" in capsys.readouterr().err


def test_how_a_file_was_saved_does_not_matter(source, target):
    run_all(source, target)
    before = target.read_bytes()
    source.write_text("\r\n \r\n".join(reversed(GOOD)) + "\r\n", "utf-8-sig")
    run_batch(NO_MODEL, source, target)
    assert target.read_bytes() == before


@pytest.mark.parametrize(
    ("content", "message"),
    [(GOOD[0].encode("utf-16"), "UTF-16"), (b"\n", "no valid request"), (b"x", "line 1: ")],
)
def test_an_unusable_input_makes_no_output(source, target, content, message):
    source.write_bytes(content)
    with pytest.raises(OnwardError, match=message):
        run_batch(NO_MODEL, source, target)
    assert not target.exists()


def test_other_files_are_left_alone(source, target, tmp_path):
    def refused(path, message, options=NO_MODEL):
        before = path.read_bytes()
        with pytest.raises(OnwardError, match=message):
            run_batch(options, source, path)
        assert path.read_bytes() == before

    (link := tmp_path / "link").hardlink_to(source)
    refused(link, "is the input file")
    for content in ("notes", '{"id": "batch_req_123", "custom_id": "a"}\n'):
        target.write_text(content)
        refused(target, "not written by onward batch")
    target.unlink()
    run_all(source, target)
    with open_results(target, lambda _: True, _model_version(NO_MODEL)):
        refused(target, "another run is writing")
    refused(target, "another model", ModelOptions(NO_MODEL.model, dtype="float32"))
    source.write_text("\n".join([GOOD[0], request("b", prompt="changed"), GOOD[2]]))
    refused(target, "line 2 of .* another request")
    with pytest.raises(OnwardError, match="No such file"):
        run_batch(NO_MODEL, source, tmp_path / "missing" / "out")


@pytest.mark.parametrize("name", ["model.safetensors", "config.json", "template.txt"])
def test_answers_from_before_a_file_changed_are_not_kept(source, target, tmp_path, name):
    options = ModelOptions(str(tmp_path), chat_template=str(tmp_path / "template.txt"))
    (tmp_path / name).write_text("old")
    run_all(source, target, options)
    run_batch(options, source, target)
    (tmp_path / name).write_text("new")
    with pytest.raises(OnwardError, match="before the model's files changed"):
        run_batch(options, source, target)


def test_an_earlier_release_s_output_is_kept_whole(source, target):
    """Byte for byte as it was written, with the shorter form of version."""
    record = (
        '{"id":"ID","custom_id":"%s","response":{"status_code":200,"request_id":"ID","body":{}},'
        '"error":null,"model_version":"e3b0c44298fc1c14"}\n'
    )
    hashes = {
        "a": "fde2af36eea17a76682cc523da8ddd34",
        "b": "5849cad5828e03eb5d10b4cf0ff6bf1a",
        "c": "f86823d292a527f777bdccf6ef039ab4",
    }
    written = "".join(record.replace("ID", f"batch_req_onward_{h}") % n for n, h in hashes.items())
    target.write_text(written)
    run_batch(NO_MODEL, source, target)
    assert target.read_text() == written


def test_an_output_with_no_model_version_is_left_alone(source, target):
    run_all(source, target)
    bare = [{k: v for k, v in r.items() if k != "model_version"} for r in records(target)]
    target.write_text("".join(json.dumps(r, separators=(",", ":")) + "\n" for r in bare))
    with pytest.raises(OnwardError, match=r"line 1 of .* has no model_version"):
        run_batch(NO_MODEL, source, target)
    assert records(target) == bare


def test_a_run_is_known_by_what_decides_its_answers(source, target):
    run_all(source, target)
    target.write_bytes(before := BOM_UTF8 + target.read_bytes())
    source.write_text(source.read_text().replace(": ", " :  "))
    run_batch(replace(NO_MODEL, revision="main"), source, target)
    for change in ({"tool_call_parser": "hermes"}, {"max_model_len": 64}):
        with pytest.raises(OnwardError, match="used another model"):
            run_batch(replace(NO_MODEL, **change), source, target)
    assert target.read_bytes() == before
