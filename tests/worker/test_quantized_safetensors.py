"""Checkpoints with integer and 4-bit weights, against the same weights as floats."""

import copy
import json
import re
import shutil
from contextlib import suppress

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from onward_protocol import OnwardError
from tests.checkpoints import rewrite_config
from tests.worker.agreement import EXACT_ON_CPU, assert_agrees, expected_logits
from tests.worker.batches import load
from tests.worker.packers import (
    DOWN,
    SCHEMES,
    in_groups,
    open_folder,
    read_matrix,
    save_quantized,
    whole,
    write_quantized,
)

ON_CPU = [*EXACT_ON_CPU, ("cpu", "auto", 0.1)]
GPTQ, AWQ, AUTO_ROUND, W4A16 = (
    SCHEMES[n][0] for n in ("GPTQ, 4 bits", "AWQ", "AutoRound", "W4A16")
)


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    """A scheme's folder and weights, which must not be changed."""
    known = {}

    def write(scheme):
        if scheme not in known:
            folder = tmp_path_factory.mktemp("quantized")
            known[scheme] = folder, write_quantized(folder, scheme)
        return known[scheme]

    return write


def edited(source, folder, changes):
    """Each change maps a tensor of `DOWN`, or None, to another, or None."""
    shutil.copy(source / "config.json", folder)
    tensors = load_file(source / "model.safetensors")
    for ending, change in changes.items():
        if (tensor := change(tensors.pop(f"{DOWN}.{ending}", None))) is not None:
            tensors[f"{DOWN}.{ending}"] = tensor.contiguous()
    save_file(tensors, folder / "model.safetensors")
    return folder


@pytest.mark.parametrize("scheme", SCHEMES)
def test_every_weight_keeps_its_values(written, scheme):
    folder, weights = written(scheme)
    checkpoint = open_folder(folder)
    assert checkpoint.shapes == open_folder(folder / "plain").shapes | {
        name: () for name in checkpoint.shapes if name.endswith("input_scale")
    }
    tolerance = 3e-7 if "NVFP4" in scheme or "smoothed" in scheme else 0
    for name, weight in [*weights.items()] * 2:  # A first read must not change the mapped file.
        own = checkpoint.read(whole(checkpoint, name))
        torch.testing.assert_close(own, weight, rtol=tolerance, atol=0)


@pytest.mark.parametrize(
    ("scheme", "bits", "has_offsets", "has_order"),
    [
        ("GPTQ, symmetric", 4, False, False),
        ("GPTQ, 3 bits", 3, True, False),
        ("GPTQ, rows", 4, True, False),
        ("GPTQ, act-order", 4, True, True),
        ("W4A16", 4, False, False),
        ("W4A8, asymmetric", 4, True, False),
        ("W8A8", 8, False, False),
        ("NVFP4", 4, False, False),
    ],
)
def test_a_matrix_has_only_what_it_needs(written, scheme, bits, has_offsets, has_order):
    own = read_matrix(written(scheme)[0])
    assert (own.bits, bool(own.offsets), own.order is not None) == (bits, has_offsets, has_order)
    assert own.scales.values.dtype == torch.float16


def test_the_config_gives_all_weights_one_format(written, tmp_path):
    folder = edited(written("GPTQ, symmetric")[0], tmp_path, {})
    rewrite_config(folder, quantization_config=GPTQ | {"group_size": 32, "desc_act": True})
    matrix = read_matrix(folder)
    assert not matrix.offsets.values.any()
    assert matrix.order.tolist() == [*range(160)]


@pytest.mark.parametrize(
    ("scheme", "family", "options"),
    [
        ("GPTQ, version 2", "LlamaForCausalLM", {}),
        ("GPTQ, dynamic", "LlamaForCausalLM", {}),
        ("mixed groups", "LlamaForCausalLM", {}),
        ("ModelOpt, smoothed", "LlamaForCausalLM", {}),
        ("GPTQ, act-order", "Qwen3MoeForCausalLM", {"num_experts": 9, "moe_intermediate_size": 96}),
        ("NVFP4", "GraniteMoeForCausalLM", {"num_local_experts": 4}),
        ("W4A16", "MixtralForCausalLM", {"num_local_experts": 11}),
        ("GPTQ, 4 bits", "GPT2LMHeadModel", {}),
    ],
)
def test_models_agree_with_transformers(tmp_path, scheme, family, options):
    expected = save_quantized(tmp_path, scheme, family, **options)
    # Rounding may change the choice of experts.
    assert_agrees(tmp_path, expected, EXACT_ON_CPU if options else ON_CPU)


@pytest.mark.parametrize("scheme", ["AWQ", "W4A16"])
def test_experts_stay_quantized_in_transformers_code(tmp_path, scheme):
    """AWQ's keep Mixtral's own names, and llm-compressor renames them."""
    write_quantized(tmp_path, scheme, "MixtralForCausalLM", num_local_experts=11)
    if scheme == "AWQ":
        kinds = {"gate": "w1", "down": "w2", "up": "w3"}
        tensors = load_file(path := tmp_path / "model.safetensors")
        names = (re.sub(r"(gate|down|up)_proj", lambda kind: kinds[kind[1]], n) for n in tensors)
        path.unlink()
        save_file(dict(zip(names, tensors.values(), strict=True)), path)
        assert_agrees(tmp_path, expected_logits(tmp_path / "plain"), EXACT_ON_CPU)
    params = load(str(tmp_path)).step.model.weights.params
    experts = [param.value for param in params if ".experts." in param.parts[0].name]
    assert len(experts) == 2 * 2 * 11
    assert all(expert.is_as_stored for expert in experts)


def test_awq_divides_an_activation_that_has_no_gate(tmp_path):
    write_quantized(tmp_path, "AWQ", "Starcoder2ForCausalLM")
    mlp, scales = "model.layers.1.mlp", (0.5 + torch.rand(160)).half()
    for folder in (tmp_path, tmp_path / "plain"):
        tensors = load_file(path := folder / "model.safetensors")
        if folder == tmp_path:
            tensors[f"{mlp}.act.scales"] = scales
        else:
            tensors[f"{mlp}.c_proj.weight"] = tensors[f"{mlp}.c_proj.weight"] / scales
        path.unlink()
        save_file(tensors, path)
    assert_agrees(tmp_path, expected_logits(tmp_path / "plain"), EXACT_ON_CPU)


@pytest.mark.parametrize(
    "fields",
    [
        {"sparsity_config": {"format": "dense", "sparsity_structure": "2:4"}},
        {"format": "dense", "config_groups": {}, "kv_cache_scheme": {"type": "float"}},
        {"moe_sparsity_config": {"method": "prune"}},
    ],
)
def test_compressed_tensors_that_are_only_floats(written, tmp_path, fields):
    plain = written("AWQ")[0] / "plain"
    config = {"quant_method": "compressed-tensors"} | fields
    rewrite_config(edited(plain, tmp_path, {}), quantization_config=config)
    assert open_folder(tmp_path).shapes == open_folder(plain).shapes


def test_stacks_of_mxfp4_blocks(written, tmp_path):
    torch.manual_seed(0)
    blocks = torch.randint(256, (3, 10, 2, 16), dtype=torch.uint8)
    scales = torch.randint(100, 140, (3, 10, 2), dtype=torch.uint8)
    changes = {"stack_blocks": lambda _: blocks, "stack_scales": lambda _: scales}
    folder = edited(written("AWQ")[0] / "plain", tmp_path, changes)
    rewrite_config(folder, quantization_config={"quant_method": "mxfp4"})
    checkpoint = open_folder(folder)
    expected = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
    assert torch.equal(checkpoint.read(whole(checkpoint, f"{DOWN}.stack")), expected)


@pytest.mark.parametrize(
    ("scheme", "name", "fields", "refused"),
    [
        ("GPTQ, 4 bits", "quantize_config.json", {"bits": 4, "group_size": 64}, {"bits": 5}),
        (
            *("ModelOpt, NVFP4", "hf_quant_config.json"),
            *({"quantization": {"quant_algo": algo}} for algo in ("NVFP4", "W4A16_AWQ")),
        ),
    ],
)
def test_settings_in_a_file_of_their_own(written, tmp_path, scheme, name, fields, refused):
    source, weights = written(scheme)
    rewrite_config(edited(source, tmp_path, {}), without=["quantization_config"])
    with pytest.raises(OnwardError, match=r"quantization_config|has shape"):
        open_folder(tmp_path).read(whole(open_folder(source), f"{DOWN}.weight"))
    (tmp_path / name).write_text(json.dumps(fields))
    torch.testing.assert_close(read_matrix(tmp_path).dequantize(), weights[f"{DOWN}.weight"])
    before = open_folder(tmp_path).fingerprint()
    (tmp_path / name).write_text(json.dumps(fields | {"checkpoint_format": "gptq_v2"}))
    assert open_folder(tmp_path).fingerprint() != before
    (tmp_path / name).write_text(json.dumps(refused))
    with pytest.raises(OnwardError, match=f"= (5|W4A16_AWQ) in .*{name} is not supported"):
        open_folder(tmp_path)


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ({"quant_method": "quark"}, "is quark, and onward reads auto-round, awq, compressed"),
        ({"load_in_4bit": True}, "no quant_method"),
        (GPTQ | {"checkpoint_format": "marlin"}, "checkpoint_format = marlin"),
        (GPTQ | {"is_marlin_format": True}, "is_marlin_format"),
        (GPTQ | {"rotation": "hadamard"}, "rotation = hadamard"),
        (GPTQ | {"adapter": {"name": "lora"}}, "adapter"),
        (AWQ | {"version": "gemv"}, "version = gemv"),
        (AWQ | {"format": "llm-awq"}, "format = llm-awq"),
        (AUTO_ROUND | {"packing_format": "auto_round:fake"}, "auto_round:fake"),
        (AUTO_ROUND | {"rotation_config": {"block_size": 32}}, "rotation_config"),
        (W4A16 | {"format": "marlin-24"}, "format = marlin-24"),
        (W4A16 | {"format": "dense"}, "save_compressed=True"),
        (W4A16 | {"moe_sparsity_config": {"method": "novice"}}, "method = novice"),
        (W4A16 | {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse-24"),
        (W4A16 | {"transform_config": {"config_groups": {}}}, "transform_config.*rotated"),
        (W4A16 | {"rotation_config": {"block_size": 32}}, "rotation_config.*rotated"),
        (GPTQ | {"spinquant_config": {"r4": True}}, "spinquant_config.*rotated"),
        (in_groups({"type": "float", "symmetric": False}), "floats must be symmetric"),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4_SVD"}, "quant_algo = NVFP4_SVD"),
        ({"quant_method": "modelopt", "quantized_layers": {"a": {"quant_algo": "IQ1_S"}}}, "IQ1_S"),
    ],
)
def test_what_cannot_be_honoured_is_refused_without_the_weights(written, tmp_path, config, cause):
    shutil.copy(written("AWQ")[0] / "config.json", tmp_path)
    rewrite_config(tmp_path, quantization_config=config)
    with pytest.raises(OnwardError, match=cause):
        open_folder(tmp_path)


def drop(_):
    return None


def cut(tensor):
    return tensor[..., 1:]


@pytest.mark.parametrize(
    ("scheme", "ending", "change", "cause"),
    [
        ("GPTQ, 4 bits", "qzeros", drop, "no tensor"),
        ("GPTQ, 4 bits", "qzeros", cut, "has shape"),
        ("GPTQ, 4 bits", "qweight", torch.Tensor.float, "is stored as torch.float32"),
        ("GPTQ, 4 bits", "weight", lambda _: torch.zeros(64, 160), "does not explain"),
        ("GPTQ, 4 bits", "lora_A.weight", lambda _: torch.zeros(4, 160), "does not explain"),
        ("GPTQ, act-order", "g_idx", drop, "no tensor"),
        ("GPTQ, act-order", "g_idx", lambda groups: groups // 2, "into groups of 64"),
        ("GPTQ, symmetric", "qzeros", lambda zeros: zeros + 0x11111111, "off by one"),
        ("AWQ", "qweight", cut, "has shape"),
        ("AWQ", "gelu_impl.scales", lambda _: torch.ones(160), "does not explain"),
        ("W4A16", "weight_shape", lambda shape: shape * 2**40, "has shape"),
        ("W4A16", "weight_scale", lambda scales: scales[1:], "the scales of"),
        ("W4A16", "pre_quant_scale", lambda _: torch.ones(160), "does not explain"),
        ("W4A16, asymmetric", "weight_zero_point", drop, "no tensor"),
        ("W4A16, act-order", "weight_g_idx", drop, "no tensor"),
        ("W4A8, asymmetric", "weight", lambda codes: codes + 1, "more than the 4 bits"),
        ("NVFP4", "weight_global_scale", drop, "no tensor"),
        ("MXFP4", "weight_global_scale", lambda _: torch.ones(1), "does not explain"),
        ("ModelOpt, smoothed", "pre_quant_scale", cut, "has shape"),
    ],
)
def test_a_faulty_tensor_is_named(written, tmp_path, scheme, ending, change, cause):
    with pytest.raises(OnwardError, match=cause) as caught:
        read_matrix(edited(written(scheme)[0], tmp_path, {ending: change}))
    assert DOWN in str(caught.value)


@st.composite
def any_tensor(draw, old):
    sizes = st.sampled_from([*old.shape, 0, 1, 2, 16])
    shape = draw(st.just(old.shape) | st.lists(sizes, max_size=3))
    dtypes = [old.dtype, torch.int32, torch.uint8, torch.int8, torch.half, torch.float8_e4m3fn]
    return torch.full(shape, draw(st.integers(-1, 3))).to(draw(st.sampled_from(dtypes)))


@settings(max_examples=300)
@given(st.sampled_from([*SCHEMES]), st.data())
def test_any_tensors_and_settings_load_or_get_a_plain_error(
    written, tmp_path_factory, scheme, data
):
    source, _ = written(scheme)
    own = {n: t for n, t in load_file(source / "model.safetensors").items() if DOWN in n}
    for name in data.draw(st.lists(st.sampled_from(sorted(own)), max_size=2)):
        own[name] = data.draw(any_tensor(own[name]))
    config = copy.deepcopy(SCHEMES[scheme][0])
    fields = config["config_groups"]["group_0"]["weights"] if "config_groups" in config else config
    for key in data.draw(st.lists(st.sampled_from(sorted(fields)), max_size=1)):
        fields[key] = data.draw(st.sampled_from([None, True, -1, 0, 2, 8, 10**30, "a", [], {}]))
    (folder := tmp_path_factory.getbasetemp() / "any-quantized").mkdir(exist_ok=True)
    save_file(own, folder / "model.safetensors")
    shutil.copy(source / "config.json", folder)
    rewrite_config(folder, quantization_config=config)
    with suppress(OnwardError):
        checkpoint = open_folder(folder)
        for name, shape in checkpoint.shapes.items():
            assert checkpoint.read(whole(checkpoint, name)).shape == shape
