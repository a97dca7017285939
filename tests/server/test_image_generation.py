"""Images through HTTP, with the openai client, against diffusers' pipelines."""

import base64
import signal
from concurrent.futures import ThreadPoolExecutor
from io import BytesIO

import diffusers
import numpy as np
import openai
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from onward import LLM
from onward.endpoints.images import EditRequest, ImageRequest
from onward.endpoints.multipart import parse_form
from onward.errors import RequestError
from onward_protocol.limits import DiffusionInfo
from tests.doc_examples import ROOT, examples
from tests.launch import Server, wait_for
from tests.pipelines import difference, load_reference, save_flux, save_pixart

PAGE = "docs/guides/diffusion.md"
CONTEXT = 24
CAT = {"prompt": "A cat.", "size": "48x32", "seed": 1, "steps": 3}
ENDLESS = CAT | {"size": "256x256", "steps": 1000}
PHOTO = Image.fromarray(np.random.default_rng(0).integers(256, size=(40, 70, 3), dtype=np.uint8))
MASK = Image.new("L", PHOTO.size)
MASK.paste(255, (10, 5, 41, 30))
SPECK = Image.new("L", PHOTO.size)
SPECK.putpixel((3, 3), 255)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_flux(tmp_path_factory.mktemp("flux"))


@pytest.fixture(scope="module")
def flux(folder):
    with Server(folder, "--max-model-len", CONTEXT) as running:
        yield running
        assert "Traceback" not in running.output()


def generate(server, prompt, stream=False, **fields):
    return server.client.images.generate(prompt=prompt, stream=stream, extra_body=fields)


def edit(server, image, mask=None, stream=False, **fields):
    files = {"image": image} | ({"mask": mask} if mask else {})
    return server.client.images.edit(prompt="A cat.", **files, stream=stream, extra_body=fields)


def opened(entry):
    return Image.open(BytesIO(base64.b64decode(entry.b64_json)))


def png(image, holes=None):
    image = image.copy()
    if holes:
        image.putalpha(holes.point(lambda level: 255 - level))
    image.save(file := BytesIO(), "png")
    return file.getvalue()


def test_concurrent_requests_match_the_pipeline_and_themselves_alone(flux, folder):
    reference = load_reference(folder)
    requests = [
        CAT,
        CAT | {"seed": 2, "steps": 7, "guidance": 9},
        CAT | {"size": "32x32", "negative_prompt": "Dog", "true_cfg_scale": 2.5},
    ]
    with ThreadPoolExecutor(len(requests)) as threads:
        replies = list(threads.map(lambda fields: generate(flux, **fields), requests))
    for fields, reply in zip(requests, replies, strict=True):
        expected = reference(**fields, max_sequence_length=CONTEXT)
        assert difference(opened(reply.data[0]), expected) <= 2
        assert reply.data == generate(flux, **fields).data


def test_each_image_reports_the_seed_that_generates_it_again(flux):
    before = flux.metric("vllm:request_success_total", finished_reason="stop")
    reply = generate(flux, **CAT | {"seed": None, "n": 3})
    assert flux.metric("vllm:request_success_total", finished_reason="stop") == before + 3
    assert (reply.size, reply.usage.input_tokens, reply.usage.output_tokens) == ("48x32", 8, 18)
    flux.wait_for_output(r"generations outcome=200 prompt_tokens=8 \S+ completion_tokens=18")
    assert len({image.b64_json for image in reply.data}) == 3
    assert generate(flux, **CAT | {"seed": reply.data[2].seed}).data == reply.data[2:]


def test_seeds_wrap_around_at_their_limit(flux):
    last, first = generate(flux, **CAT | {"seed": 2**63 - 1, "n": 2}).data
    assert (last.seed, first.seed) == (2**63 - 1, 0)


@pytest.mark.parametrize("kind", ["jpeg", "webp"])
def test_other_formats(flux, kind):
    [fine], [coarse] = (
        generate(flux, **CAT, output_format=kind, output_compression=q).data for q in (None, 10)
    )
    assert opened(fine).format == kind.upper()
    assert len(coarse.b64_json) < len(fine.b64_json)


def test_a_stream_counts_steps_and_ends_in_the_image(flux):
    *progress, last = generate(flux, **CAT, stream=True, partial_images=0)
    assert [(e.type, e.step, e.steps) for e in progress] == [
        ("image_generation.progress", step, 3) for step in (1, 2)
    ]
    openai.types.ImageGenCompletedEvent.model_validate(last.to_dict())
    assert last.b64_json == generate(flux, **CAT).data[0].b64_json


@pytest.mark.parametrize(
    ("files", "fields", "expected"),
    [
        ((png(PHOTO), png(PHOTO, MASK)), {}, {"strength": 1}),
        (([png(PHOTO)], png(PHOTO, MASK)), {"strength": 0.5, "size": "32x48"}, {}),
        ((png(PHOTO),), {}, {"mask_image": Image.new("L", PHOTO.size, 255)}),
        (
            (png(PHOTO, MASK),),
            {},
            {
                "strength": 1,
                "image": Image.composite(Image.new("RGB", PHOTO.size, "white"), PHOTO, MASK),
            },
        ),
    ],
    ids=["mask", "resized", "whole", "own holes"],
)
def test_edits_match_the_inpainting_pipeline(flux, folder, files, fields, expected):
    fields = {"seed": 5, "steps": 5, "guidance": 2.5} | fields
    inputs = {"size": "64x32", "image": PHOTO, "mask_image": MASK} | fields | expected
    reference = load_reference(folder, diffusers.FluxInpaintPipeline)
    [image] = edit(flux, *files, **fields).data
    assert difference(opened(image), reference("A cat.", **inputs, max_sequence_length=24)) <= 2


@pytest.mark.parametrize(
    "fields",
    [
        {"prompt": ""},
        {"prompt": "x" * CONTEXT},
        {"prompt": "x" * CONTEXT, "stream": True},
        {"negative_prompt": "x" * CONTEXT},
        {"negative_prompt": "Dog", "true_cfg_scale": 1},
        *({"size": size} for size in ("40x32", "0x0", "4096x4096", "8192x16", "large")),
        {"n": 11},
        {"steps": 0},
        {"response_format": "url"},
        {"partial_images": 2},
        {"background": "transparent"},
        {"style": "vivid"},
        {"output_format": "gif"},
        {"output_compression": 50},
    ],
    ids=str,
)
def test_refusals_name_the_field(flux, fields):
    steps = flux.metric("onward:steps_total")
    with pytest.raises(openai.BadRequestError) as refusal:
        generate(flux, **CAT | fields)
    assert flux.metric("onward:steps_total") == steps
    assert refusal.value.param == next(iter(fields))


@pytest.mark.parametrize(
    ("files", "param", "cause"),
    [
        ((b"%PDF-1.7",), "image", "not a PNG"),
        ((b"GIF89a",), "image", "corrupt GIF"),
        ((png(PHOTO)[:200],), "image", "corrupt"),
        (([png(PHOTO)] * 2,), "image", "only one"),
        ((png(PHOTO), png(MASK)), "mask", "no fully transparent area"),
        ((png(PHOTO), png(PHOTO, SPECK)), "mask", "too thin"),
        ((png(PHOTO), png(Image.new("RGBA", (8, 8)))), "mask", "the mask is 8x8"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_files_are_refused(flux, files, param, cause):
    with pytest.raises(openai.BadRequestError, match=cause) as refusal:
        edit(flux, *files)
    assert refusal.value.param == param


def test_text_endpoints_say_what_the_model_is_for(flux):
    chat = {"messages": [{"role": "user", "content": "Hi"}]}
    bodies = {"/v1/chat/completions": chat, "/v1/completions": {"prompt": [0]}, "/tokenize": chat}
    for path, body in bodies.items():
        response = flux.http.post(path, json=body)
        assert (response.status_code, "gives images" in response.text) == (400, True)
    assert flux.client.models.list().data[0].max_model_len == CONTEXT


def test_a_client_that_leaves_or_runs_out_of_time_stops_its_image(flux):
    before = flux.metric("onward:steps_total")
    with generate(flux, **ENDLESS, stream=True) as events:
        next(events)
    with pytest.raises(openai.APIStatusError, match="timeout"):
        generate(flux, **ENDLESS, timeout=0.05)
    generate(flux, **CAT)
    wait_for(lambda: flux.metric("vllm:num_requests_running") == 0)
    assert flux.metric("onward:steps_total") < before + ENDLESS["steps"]
    assert flux.metric("vllm:request_success_total", finished_reason="abort") >= 2


@pytest.mark.slow
def test_an_image_survives_its_worker(flux):
    fields = {"seed": 1, "steps": 100, "strength": 0.9}
    events, worker = (
        edit(flux, png(PHOTO), stream=True, **fields),
        flux.children(),
    )
    first = next(events)
    worker["onward-worker-0"].send_signal(signal.SIGKILL)
    *progress, last = events
    assert [event.step for event in (first, *progress, last)] == list(range(1, 91))
    assert last.b64_json == edit(flux, png(PHOTO), **fields).data[0].b64_json
    assert flux.metric("onward:replica_restarts_total") == 1


def test_the_docs_run_and_list_every_field(flux, tmp_path, monkeypatch, capsys):
    [code] = examples(PAGE, "python")
    code = code.replace("256", "32").replace("96", "16")
    code = code.replace('"seed": 7', '"steps": 2')
    code = code.replace("stream=", 'extra_body={"steps": 2}, stream=')
    monkeypatch.chdir(tmp_path)
    exec(code.replace("http://127.0.0.1:8000", flux.url), {})
    assert "image_edit.completed" in capsys.readouterr().out
    assert Image.open(tmp_path / "storm.png").size == (32, 32)
    page = (ROOT / PAGE).read_text()
    assert [name for name in EditRequest.model_fields if f"`{name}`" not in page] == []


@pytest.mark.slow
def test_python_generates_and_edits(folder, flux, tmp_path):
    fields = {"seed": 1, "steps": 3, "size": "48x32"}
    (tmp_path / "mask.png").write_bytes(mask := png(PHOTO, MASK))
    with LLM(folder, max_model_len=CONTEXT) as llm:
        images = llm.draw(["A dog.", "A cat."], n=2, **fields)
        [edited] = llm.draw("A cat.", image=PHOTO, mask=tmp_path / "mask.png", **fields)
        with pytest.raises(RequestError, match="prompt has 26 tokens"):
            llm.draw("x" * CONTEXT)
    assert [image.info["seed"] for image in images] == [1, 2, 1, 2]
    assert np.array_equal(images[2], opened(generate(flux, **CAT).data[0]))
    assert np.array_equal(edited, opened(edit(flux, png(PHOTO), mask, **fields).data[0]))


@pytest.mark.slow
def test_pixart_over_two_replicas_generates_and_cannot_edit(tmp_path):
    with Server(save_pixart(tmp_path), "--data-parallel-size", 2, "--transport", "msgpack") as two:
        first, second = generate(two, **CAT, n=2).data
        assert difference(opened(first), load_reference(tmp_path)(**CAT)) <= 2
        assert generate(two, **CAT | {"seed": 2}).data == [second]
        with pytest.raises(openai.BadRequestError, match="PixArtSigmaPipeline cannot edit"):
            edit(two, png(PHOTO))


@pytest.mark.parametrize(
    ("guidance", "is_cfg", "field"), [(0.0, False, "guidance"), (4.5, True, "true_cfg_scale")]
)
def test_guidance_that_a_pipeline_lacks_is_refused(guidance, is_cfg, field):
    pipeline = DiffusionInfo("Pipeline", CONTEXT, 16, 64, 4, guidance, is_cfg)
    with pytest.raises(RequestError) as refusal:
        ImageRequest(prompt="A cat.", **{field: 3.0}).diffusion_params(pipeline)
    assert refusal.value.param == field


@given(st.integers(1, 20_000), st.integers(1, 20_000))
def test_any_original_gets_a_size_that_the_pipeline_takes(width, height):
    params = ImageRequest(prompt="A cat.").diffusion_params(
        DiffusionInfo("", 1, 16, 64, 4, 0), (width, height)
    )
    assert params.width <= max(width, 16)
    assert params.height <= max(height, 16)


def test_the_default_size_shrinks_to_what_memory_allows():
    params = ImageRequest(prompt="A cat.").diffusion_params(
        DiffusionInfo("", 1, 16, 1024, 4, 0, max_area=600**2)
    )
    assert (params.width, params.height) == (592, 592)


_FORM = b'--b\r\nContent-Disposition: form-data; name="a"; filename="a"\r\n\r\nfile\r\n--b--\r\n'


@given(st.integers(0, len(_FORM)), st.integers(0, 9), st.binary(max_size=4))
def test_a_damaged_form_is_read_or_refused(start, length, junk):
    content = _FORM[:start] + junk + _FORM[start + length :]
    try:
        fields = parse_form("multipart/form-data; boundary=b", content)
    except RequestError:
        assert content != _FORM
    else:
        assert content != _FORM or fields == {"a": b"file"}
