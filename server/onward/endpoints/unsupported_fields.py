"""Fields of other APIs that would change the output, and so must not be ignored as unknown.

Most are from OpenAI, vLLM, SGLang, llama.cpp, Ollama, TGI, OpenRouter, Cohere and Jina. Each
has the values that ask for nothing, or else the name of our field for the same thing. A field that
only tunes another one, such as `mirostat_tau`, needs no entry.
"""

from typing import Any

Unsupported = dict[str, list[Any] | str]


def never(*names: str) -> Unsupported:
    return {name: [] for name in names}


def unless(neutral: Any, *names: str) -> Unsupported:
    return {name: [neutral] for name in names}


def renamed(field: str, *names: str) -> Unsupported:
    return dict.fromkeys(names, field)


ADAPTERS = unless([], "lora") | never("lora_path", "lora_request", "adapter_id")

PROMPT: Unsupported = {
    **never("messages", "prompt_embeds", "input_ids", "image_data", "multi_modal_data"),
    **never("truncate_prompt_tokens", "session_params"),
    **unless("", "system", "system_prompt", "instructions", "template", "chat_template", "suffix"),
    **unless([], "images", "documents", "tools", "functions"),
    **unless({}, "mm_processor_kwargs", "media_io_kwargs", "tokenization_kwargs"),
    **unless({}, "images_config", "image_config"),
    **never("max_dynamic_patch", "min_dynamic_patch", "tool_prompt"),
    "safe_prompt": [False],
    "truncate": [False, True],  # Ollama's only cuts a prompt that we refuse. TGI's is a length.
    "tool_choice": ["none", "auto"],
    "function_call": ["none", "auto"],
    "truncation_side": ["left"],
}
"""They add to what the model reads."""

_SAMPLERS: Unsupported = {
    **unless(1, "typical_p", "typical", "tfs_z", "tfs", "num_beams"),
    **unless(0, "top_a", "mirostat", "mirostat_mode", "dry_multiplier", "xtc_probability"),
    **unless(0, "dynatemp_range", "smoothing_factor", "epsilon_cutoff", "eta_cutoff"),
    **unless(0, "no_repeat_ngram_size"),
    **unless(-1, "repeat_last_n", "adaptive_target"),
    **unless(True, "do_sample", "penalize_newline", "penalize_nl"),
    **unless(False, "early_stopping", "watermark", "watermarking"),
    **unless([], "bad_words", "bad_words_ids", "banned_strings", "logits_processors"),
    **unless({}, "vllm_xargs", "extra_args", "custom_params"),
    **never("samplers", "custom_logit_processor", "repetition_detection", "preset"),
    **renamed("temperature", "temp"),
    **renamed("repetition_penalty", "rep_pen", "rep_penalty"),
    **renamed("seed", "random_seed", "sampling_seed", "sampler_seed"),
    **renamed("n", "n_cmpl", "num_return_sequences", "num_generations", "candidate_count"),
    "top_n_sigma": [-1, 0],
    "min_keep": [0, 1],
}
_LENGTHS: Unsupported = {
    **renamed("max_tokens", "max_new_tokens", "max_output_tokens", "num_predict", "max_length"),
    **renamed("max_tokens", "max_tokens_to_sample", "max_gen_len"),
    **renamed("min_tokens", "min_new_tokens"),
    **renamed("stop", "stop_sequences", "stop_sequence", "stop_strings", "stopping_strings"),
    **unless(-1, "thinking_token_budget", "thinking_budget"),
    **unless(-1, "thinking_budget_tokens", "reasoning_budget_tokens"),
    **unless([], "stop_regex"),
    "n_indent": [0],
    "t_max_predict_ms": [-1, 0],
}
_CONSTRAINTS: Unsupported = {
    **renamed("guided_regex", "regex"),
    **renamed("guided_grammar", "ebnf"),
    **renamed("structured_outputs", "guided_decoding"),
    **never("structural_tag", "guided_whitespace_pattern"),
    "format": [""],
    "grammar_lazy": [False],
    "grammar_triggers": [[]],
}
_REPLIES: Unsupported = {
    **never("audio", "web_search_options", "moderation"),
    **never("kv_transfer_params", "ec_transfer_params"),
    **unless([], "plugins", "response_fields", "logprob_token_ids", "prompt_logprob_token_ids"),
    **unless(0, "n_probs", "top_n_tokens", "top_logprobs"),
    **unless(True, "include_reasoning", "separate_reasoning", "stream_reasoning", "detokenize"),
    **unless(False, "echo", "no_stop_trim", "return_full_text", "decoder_input_details"),
    **unless(False, "post_sampling_probs", "return_tokens", "return_tokens_as_token_ids"),
    **unless(False, "return_prompt_text", "return_prompt_token_ids", "return_token_offsets"),
    **unless(False, "return_hidden_states", "return_routed_experts", "return_logprob"),
    "modalities": [["text"]],
    "verbosity": ["medium"],
    "reasoning_format": ["auto", "deepseek", "parsed"],
}
GENERATION = PROMPT | _SAMPLERS | _LENGTHS | _CONSTRAINTS | _REPLIES

SCORING: Unsupported = {
    **PROMPT,
    **never("temperature", "top_k", "top_p", "min_p", "logit_bias", "allowed_token_ids"),
    **never("presence_penalty", "frequency_penalty", "repetition_penalty", "length_penalty"),
    **never("logprobs", "top_logprobs", "prompt_logprobs"),
    "stream": [False],
}
"""Where the model's own distribution is the output."""

POOLING: Unsupported = {
    **never("instruction", "instruct", "chat_template", "pooling_params", "padding"),
    **never("normalize", "normalized", "embd_normalize", "messages", "image", "images"),
    **unless(True, "use_activation", "activation"),
    **unless({}, "chat_template_kwargs"),
    "truncation_side": ["right"],
    "truncation_direction": ["right", "Right"],
}
EMBEDDINGS: Unsupported = {
    **renamed("prompt_name", "input_type", "task", "task_type"),
    **renamed("dimensions", "output_dimension", "output_dimensionality", "truncate_dim"),
    **unless("float", "output_dtype", "embedding_type"),
    **never("embed_overrides"),
    "embedding_types": [["float"]],
    "embed_dtype": ["float32"],
    "endianness": ["little", "native"],
    **unless(False, "late_chunking", "return_multivector"),
}
RERANK: Unsupported = {
    **unless(0, "max_tokens_per_query", "max_tokens_per_doc"),
    **unless(False, "raw_scores", "return_embeddings"),
    **never("prompt_name"),
    "add_special_tokens": [True],
    "max_chunks_per_doc": [1],
    "rank_fields": [["text"]],
}

IMAGES: Unsupported = {
    **renamed("size", "width", "height", "aspect_ratio"),
    **renamed("steps", "num_inference_steps"),
    **renamed("guidance", "guidance_scale", "cfg_scale"),
    **never("image", "images", "image_url", "mask", "strength", "markup", "svg", "complexity"),
    **never("previous_request_id", "encrypted_edit_state", "style", "diffusers_kwargs"),
    **never("sampler", "sampler_name", "scheduler", "flow_shift", "max_sequence_length"),
    **never("prompt_2", "negative_prompt_2", "num_images_per_prompt", "frame_duration_ms"),
    **unless(False, "enhance_prompt", "enable_upscaling", "enable_teacache"),
    "response_format": ["b64_json"],
    "background": ["opaque", "auto"],
    "quality": ["auto", "standard"],
    "moderation": ["auto"],
    "input_fidelity": ["low"],
    "partial_images": [0, "0"],
    "frame_count": [1, "1"],
    "store": [False, "false"],
}
"""A form has only text."""

IMAGE_SIZES = never("min_pixels", "max_pixels", "resized_height", "resized_width")
IMAGE_SIZES |= never("min_dynamic_patch", "max_dynamic_patch")

SCHEMA_KEYWORDS = never(
    "properties", "required", "items", "enum", "anyOf", "oneOf", "allOf", "$ref"
)
"""Of a JSON schema that was put one level too high."""
