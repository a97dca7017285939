"""The real scheduler and runner, with no sockets, against diffusers' pipelines."""

import json
import random
import shutil
from dataclasses import replace

import diffusers
import numpy as np
import pytest
import torch
from huggingface_hub import hf_hub_download
from PIL import Image
from safetensors.torch import load_file, save_file

from onward.endpoints.images import ImageRequest, count_tokens
from onward.errors import RequestError
from onward_protocol.control import FROM_WORKER, TO_WORKER, WorkerConfig
from onward_protocol.errors import OnwardError
from onward_protocol.forward import validate
from onward_protocol.hub.model_files import ModelFiles
from onward_protocol.requests import Progress, Submit
from onward_protocol.transport.endpoint import MAX_HEADER_BYTES
from onward_scheduler.scheduler import Scheduler
from onward_worker import host
from onward_worker.kernels import dispatch, platforms
from onward_worker.tasks.diffusion import loading
from onward_worker.tasks.diffusion.flux import Flux
from onward_worker.tasks.loading import load_runner
from tests.pipelines import difference, load_reference, save_flux, save_pixart

CAT = {"prompt": "A cat. ", "size": "48x32", "seed": 1, "steps": 3}
DOG = {"prompt": "Dog", "size": "48x32", "seed": 2, "steps": 5, "guidance": 1.0}
OWL = {"prompt": "an owl", "size": "16x64", "seed": 2**40, "steps": 2, "negative_prompt": "Red"}
CONTEXT = 24

pytestmark = pytest.mark.filterwarnings("ignore:__array__:DeprecationWarning")  # In diffusers.


class ImageRig:
    def __init__(self, folder, **options):
        config = WorkerConfig(str(folder), "", **{"max_model_len": CONTEXT} | options)
        with torch.inference_mode():
            self.runner = load_runner(config)
        self.limits, self.platform = self.runner.limits, platforms.detect(config.device)
        self.scheduler, self.batches, self.results, self.rows = Scheduler(self.limits), [], {}, []

    def submit(self, fields, first_row=0, **changes):
        params = replace(ImageRequest(**fields).diffusion_params(self.limits.diffusion), **changes)
        steps, number = (
            np.zeros(params.steps - params.skipped_steps, np.int32),
            len(self.rows),
        )
        self.rows.append(0)
        assert not self.scheduler.submit(
            Submit(steps, first_row, diffusion=params, request_id=number)
        )
        return number

    def step(self):
        if (batch := self.scheduler.schedule()) is None:
            return False
        header, payload = TO_WORKER.to_frames(batch)
        assert len(header) < MAX_HEADER_BYTES
        self.batches.append(batch := TO_WORKER.decode(header, payload))
        validate(batch, self.limits)
        dispatch.use_platform(self.platform)
        with torch.inference_mode():
            output = FROM_WORKER.decode(*FROM_WORKER.to_frames(self.runner.run(batch)))
        for report in self.scheduler.complete(output):
            assert isinstance(report, Progress)
            numbers = report.request_ids.repeat(report.row_counts).tolist()
            for number in numbers:
                self.rows[number] += 1
            self.results |= {numbers[image.row]: image for image in output.images}
        return True

    def finish(self, *numbers):
        while self.step():
            pass
        return [self.results[number] for number in numbers]

    def generate(self, fields, **changes):
        [output] = self.finish(self.submit(fields, **changes))
        assert output.fault is None
        return output.pixels


@pytest.fixture(autouse=True)
def _spare_collections(monkeypatch):
    """In this large process, each takes longer than a load."""
    monkeypatch.setattr(host, "return_freed_memory", lambda: None)


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    savers = {"dev": save_flux, "schnell": save_flux, "Alpha": save_pixart, "Sigma": save_pixart}
    return {name: save(tmp_path_factory.mktemp(name), name) for name, save in savers.items()}


@pytest.fixture(scope="module")
def flux(folders):
    return ImageRig(folders["dev"])


def change(folder, file, **settings):
    (folder / file).write_text(json.dumps(json.loads((folder / file).read_text()) | settings))
    return folder


def changed(folder, copy, file, **settings):
    return change(shutil.copytree(folder, copy, dirs_exist_ok=True), file, **settings)


@pytest.mark.parametrize(
    ("name", "options", "levels"),
    [
        ("dev", {}, 2),
        pytest.param("dev", {"quantization": "int8"}, 8, marks=pytest.mark.slow),
        pytest.param("dev", {"device": "portable"}, 1, marks=pytest.mark.slow),
        ("schnell", {"dtype": "float32"}, 1),
        pytest.param("Alpha", {"dtype": "float32"}, 1, marks=pytest.mark.slow),
        ("Sigma", {}, 2),
    ],
)
def test_images_match_the_pipeline_alone_and_in_any_batch(folders, name, options, levels):
    rig, reference = ImageRig(folders[name], **options), load_reference(folders[name])
    owl = OWL | ({"true_cfg_scale": 4.0} if name in ("dev", "schnell") else {})
    requests = [CAT, DOG | {"steps": 4}, owl]
    alone = [rig.generate(fields) for fields in requests]
    for image, fields in zip(alone, requests, strict=True):
        assert difference(image, reference(**fields, max_sequence_length=CONTEXT)) <= levels

    numbers, chance = {}, random.Random(name)
    for index in chance.choices(range(len(requests)), k=6):
        numbers[rig.submit(requests[index])] = index
        if chance.random() < 0.4:
            rig.step()
    for output, index in zip(rig.finish(*numbers), numbers.values(), strict=True):
        assert np.array_equal(output.pixels, alone[index])
    assert any(len(set(batch.positions.tolist())) > 1 for batch in rig.batches)


@pytest.mark.parametrize("name", ["dev", "Sigma"])
def test_latents_keep_their_bits_in_a_batch(folders, name):
    """Finer than pixels, which round most differences away."""
    rig, found, threads = ImageRig(folders[name]), [], torch.get_num_threads()
    torch.set_num_threads(3)  # Shares then end in the middle of a vector.
    for others in (0, 1, 4):
        numbers = [rig.submit(CAT | {"size": "112x80", "seed": s}) for s in range(1 + others)]
        rig.step()
        found.append(rig.runner._states[rig.batches[-1].diffusion.slots[0]].latents)
        for number in numbers:
            rig.scheduler.cancel(number)
    torch.set_num_threads(threads)
    assert all(torch.equal(found[0], latents) for latents in found[1:])


@pytest.mark.parametrize("strength", [1, 0.6])
def test_an_edit_matches_the_inpainting_pipeline(folders, flux, strength):
    original = np.random.default_rng(0).integers(256, size=(32, 48, 4), dtype=np.uint8)
    expected = load_reference(folders["dev"], diffusers.FluxInpaintPipeline)(
        **DOG,
        image=Image.fromarray(original[..., :3]),
        mask_image=Image.fromarray(original[..., 3]),
        strength=strength,
        max_sequence_length=CONTEXT,
    )
    flux.submit(CAT)
    image = flux.generate(DOG, original=original, skipped_steps=5 - round(5 * strength))
    assert difference(image, expected) <= 2


@pytest.mark.parametrize(
    "settings",
    [
        {"sample_size": 32},
        # Only at 1024 pixels is Alpha told the size.
        pytest.param({"sample_size": 128, "patch_size": 4}, marks=pytest.mark.slow),
    ],
)
def test_pixart_generates_the_nearest_trained_size_and_resizes_it(tmp_path, settings):
    folder = save_pixart(tmp_path, "Alpha", **settings)
    fields = CAT | {"size": "96x64"}
    assert difference(ImageRig(folder).generate(fields), load_reference(folder)(**fields)) <= 2


@pytest.mark.slow
@pytest.mark.parametrize(
    ("scheduler", "steps"),
    [("DDIM", 3), ("DDPM", 1), ("LCM", 3), ("EulerDiscrete", 3), ("EulerAncestralDiscrete", 3)],
)
def test_pixart_with_other_schedulers(folders, tmp_path, scheduler, steps):
    kind = ["diffusers", f"{scheduler}Scheduler"]
    folder = changed(folders["Alpha"], tmp_path, "model_index.json", scheduler=kind)
    fields = CAT | {"steps": steps}
    assert difference(ImageRig(folder).generate(fields), load_reference(folder)(**fields)) <= 2


def test_a_step_keeps_to_its_budget_even_when_images_resume(folders):
    rig = ImageRig(folders["dev"], max_num_batched_tokens=500)
    expected = rig.generate(DOG)
    numbers = [rig.submit(DOG, first_row) for first_row in (4, 3, 2, 0)]
    for output in rig.finish(*numbers):
        assert np.array_equal(output.pixels, expected)
    assert rig.rows[1:] == [1, 2, 3, 5]
    assert max(batch.meta.num_sequences for batch in rig.batches) == 2


def test_a_cancelled_image_leaves_at_once_and_its_slot_is_reused(flux):
    expected, number = flux.generate(CAT), flux.submit(DOG)
    flux.step()
    flux.scheduler.cancel(number)
    assert not flux.step()
    assert np.array_equal(flux.generate(CAT), expected)


def test_a_large_batch_of_new_images_fits_a_header(folders):
    rig = ImageRig(folders["dev"], max_num_seqs=2000, max_num_batched_tokens=1 << 30)
    for _ in range(2000):
        rig.submit(CAT)
    header, _ = TO_WORKER.to_frames(rig.scheduler.schedule())
    assert len(header) < MAX_HEADER_BYTES


def test_bad_luck_harms_no_other_image(flux, monkeypatch):
    expected, predict = flux.generate(CAT), Flux.predict

    def predict_unless_large(family, passes):
        if any(state.params.seed == 13 for state, _ in passes):
            raise torch.OutOfMemoryError
        return predict(family, passes)

    monkeypatch.setattr(Flux, "predict", predict_unless_large)
    numbers = [
        flux.submit(CAT, first_row=2, guidance=float("nan")),
        flux.submit(CAT | {"seed": 13, "steps": 1}),
        flux.submit(CAT),
    ]
    nan, large, lucky = flux.finish(*numbers)
    assert "NaN" in nan.fault
    assert "out of memory" in large.fault
    assert np.array_equal(lucky.pixels, expected)


def test_clip_sums_up_the_start_of_a_prompt_that_t5_reads_whole(folders):
    fields = CAT | {"prompt": "word " * 30}
    image = ImageRig(folders["dev"], max_model_len=None).generate(fields)
    assert difference(image, load_reference(folders["dev"])(**fields)) <= 2


def test_shards_in_bfloat16_load(folders, tmp_path):
    pipeline = diffusers.DiffusionPipeline.from_pretrained(folders["dev"], dtype=torch.bfloat16)
    pipeline.save_pretrained(tmp_path, max_shard_size="40KB")
    expected = load_reference(tmp_path, dtype=torch.float32)(**CAT, max_sequence_length=CONTEXT)
    assert difference(ImageRig(tmp_path).generate(CAT), expected) <= 2


def test_a_checkpoint_in_the_style_of_the_first_pixart_loads(folders, tmp_path):
    """Older names of classes, settings and tensors, 16 bits, and only a spiece.model."""
    pipeline = diffusers.DiffusionPipeline.from_pretrained(folders["Alpha"])
    pipeline.text_encoder.resize_token_embeddings(32128, mean_resizing=False)
    pipeline.to(torch.float16).save_pretrained(saved := tmp_path / "saved")
    shutil.rmtree(saved / "tokenizer")
    (saved / "tokenizer").mkdir()
    for name in ("spiece.model", "tokenizer_config.json"):
        shutil.copy(hf_hub_download("google/flan-t5-small", name), saved / "tokenizer")
    renames = {"to_q": "query", "to_k": "key", "to_v": "value", "to_out.0": "proj_attn"}
    tensors = load_file(path := saved / "vae/diffusion_pytorch_model.safetensors")
    for new, old in renames.items():
        tensors = {name.replace(new, old): tensor.clone() for name, tensor in tensors.items()}
    save_file(tensors, path)
    change(saved, "text_encoder/config.json", tie_word_embeddings=False, torch_dtype="float32")
    older = {"_class_name": "Transformer2DModel", "num_vector_embeds": None}
    change(saved, "transformer/config.json", **older)
    change(saved, "model_index.json", transformer=["diffusers", "Transformer2DModel"])
    rig = ImageRig(saved)
    fields = CAT | {"prompt": " An ÉCLAIR,  猫 "}
    expected = load_reference(saved, dtype=torch.float32)(**fields)
    assert difference(rig.generate(fields), expected) <= 2

    info, tokenizer = rig.limits.diffusion, rig.runner._family._tokenizer
    params = ImageRequest(**fields, guidance=1).diffusion_params(info)
    assert count_tokens(info, params) == len(tokenizer("an éclair,  猫").input_ids)


@pytest.mark.parametrize(("scheduler", "most"), [("DPMSolverMultistep", 999), ("LCM", 50)])
def test_more_steps_than_a_scheduler_has_are_refused(folders, tmp_path, scheduler, most):
    kind = ["diffusers", f"{scheduler}Scheduler"]
    rig = ImageRig(changed(folders["Alpha"], tmp_path, "model_index.json", scheduler=kind))
    rig.submit(CAT | {"steps": most})
    rig.step()
    [state] = rig.runner._states.values()
    assert len(state.scheduler.timesteps.unique()) == most
    with pytest.raises(RequestError, match=f"up to {most} steps"):
        rig.submit(CAT | {"steps": most + 1})


def test_weights_that_would_not_fit_are_never_fetched(folders, tmp_path):
    ignore = shutil.ignore_patterns("*.safetensors")
    bare = shutil.copytree(folders["dev"], tmp_path / "bare", ignore=ignore)
    huge = change(bare, "transformer/config.json", num_attention_heads=2**16)
    with pytest.raises(OnwardError, match=r"too little memory: loading .* needs at least"):
        ImageRig(huge)


def test_the_type_of_an_accelerator_matches_the_pipeline(folders):
    reference = load_reference(folders["dev"], dtype=torch.bfloat16)
    image = ImageRig(folders["dev"], device="portable", dtype="bfloat16").generate(CAT)
    assert difference(image, reference(**CAT, max_sequence_length=CONTEXT)) <= 2


def test_dummy_weights_need_no_files(folders, tmp_path):
    ignore = shutil.ignore_patterns("*.safetensors")
    folder = shutil.copytree(folders["dev"], tmp_path / "bare", ignore=ignore)
    assert ImageRig(folder, load_format="dummy").generate(CAT).shape == (32, 48, 3)
    (folder / "vae/diffusion_pytorch_model.bin").write_bytes(b"a pickle")
    with pytest.raises(OnwardError, match=r"cannot find vae/diffusion_pytorch_model\.safetensors"):
        ImageRig(folder)


@pytest.mark.parametrize(
    ("file", "settings", "cause"),
    [
        ("model_index.json", {"_class_name": "SanaPipeline"}, "SanaPipeline is not supported"),
        ("model_index.json", {"vae": ["my_code", "AutoencoderKL"]}, "the vae is .*my_code"),
        ("model_index.json", {"scheduler": ["diffusers", "PNDMScheduler"]}, "PNDMScheduler"),
        ("vae/config.json", {"norm_num_groups": 5}, "cannot load the vae"),
        ("text_encoder/config.json", {"transformers_weights": "a.bin"}, "transformers_weights"),
    ],
)
def test_unknown_parts_are_refused(folders, tmp_path, file, settings, cause):
    with pytest.raises(OnwardError, match=cause):
        ImageRig(changed(folders["dev"], tmp_path, file, **settings))


def test_a_missing_tensor_is_refused(folders, tmp_path):
    folder = shutil.copytree(folders["Sigma"], tmp_path / "copy")
    path = folder / "transformer/diffusion_pytorch_model.safetensors"
    save_file({k: v.clone() for k, v in load_file(path).items() if k != "proj_out.bias"}, path)
    with pytest.raises(OnwardError, match=r"proj_out\.bias"):
        ImageRig(folder)


@pytest.mark.parametrize(
    ("options", "flag"),
    [
        ({"quantization": "int4"}, "--quantization int4"),
        ({"quantization": "int8", "device": "portable"}, "--quantization"),
        ({"kv_cache_memory_bytes": 1}, "--kv-cache-memory-bytes"),
        ({"max_model_len": 513}, "--max-model-len"),
    ],
)
def test_flags_are_refused_by_name(folders, options, flag):
    with pytest.raises(OnwardError, match=flag):
        ImageRig(folders["dev"], **options)


def test_without_the_extra_an_error_says_what_to_install(folders, monkeypatch):
    monkeypatch.setattr(loading, "find_spec", lambda _: None)
    with pytest.raises(OnwardError, match=r"pip install 'onward\[diffusion\]'"):
        ImageRig(folders["dev"])


@pytest.mark.slow
def test_a_hub_name_fetches_its_files_by_name(folders, flux, tmp_path, monkeypatch):
    def download(_, name):
        (copy := tmp_path / name).parent.mkdir(exist_ok=True)
        return shutil.copy(folders["dev"] / name, copy)

    monkeypatch.setattr(ModelFiles, "_download", download)
    assert np.array_equal(ImageRig("nobody/pipeline").generate(CAT), flux.generate(CAT))
