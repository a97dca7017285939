"""Runs in OpenVINO's environment: answers each line of prompts with a line of timings.

Arguments: the model's folder, then NAME=VALUE settings. Names in capitals are properties of the
CPU device, and the others are whole-number fields of the scheduler.
"""

import json
import sys
from time import perf_counter
from typing import Any

import openvino_genai as genai


def load_pipeline(folder: str, settings: dict[str, str]) -> Any:
    scheduler = genai.SchedulerConfig()
    for name, value in settings.items():
        if name.islower():
            setattr(scheduler, name, int(value))
    properties = {name: value for name, value in settings.items() if name.isupper()}
    return genai.ContinuousBatchingPipeline(folder, scheduler, "CPU", properties)


def run_wave(pipeline: Any, prompts: list[Any], config: Any) -> list[dict[str, Any]]:
    """Does a server's work for texts or chats that arrive together: template, tokens and text."""
    tokenizer = pipeline.get_tokenizer()
    start = perf_counter()
    requests = []
    for number, prompt in enumerate(prompts):
        text = prompt if isinstance(prompt, str) else tokenizer.apply_chat_template(prompt, True)
        token_ids = tokenizer.encode(text, add_special_tokens=False).input_ids
        handle = pipeline.add_request(number, token_ids, config)
        requests.append((handle, token_ids.size, [], []))
    while pipeline.has_non_finished_requests():
        pipeline.step()
        for handle, _, output, times in requests:
            while handle.can_read():
                for piece in handle.read().values():
                    output += piece.generated_ids
                    times.append(perf_counter() - start)
    tokenizer.decode([output for _, _, output, _ in requests])
    return [
        dict(input_tokens=size, output_tokens=len(output), chunk_times=times, latency=times[-1])  # noqa: C408
        for _, size, output, times in requests
    ]


def configure(config: Any, fields: dict[str, Any]) -> Any:
    """Takes the fields of an OpenAI-style request."""
    config.max_new_tokens = fields.get("max_tokens", 1)
    config.num_return_sequences = fields.get("n", 1)
    config.do_sample = fields.get("temperature", 0) > 0
    if config.do_sample:
        config.temperature, config.top_p = fields["temperature"], fields["top_p"]
    if fields.get("use_beam_search"):
        config.num_beams = fields["best_of"]
    for name in ("presence_penalty", "frequency_penalty", "ignore_eos"):
        if name in fields:
            setattr(config, name, fields[name])
    if "response_format" in fields:
        schema = json.dumps(fields["response_format"]["json_schema"]["schema"])
        config.structured_output_config = genai.StructuredOutputConfig(json_schema=schema)
    return config


def main() -> None:
    folder, *settings = sys.argv[1:]
    pipeline = load_pipeline(folder, dict(setting.split("=") for setting in settings))
    for line in sys.stdin:
        prompts, fields, concurrency = json.loads(line)
        config = configure(pipeline.get_config(), fields)
        start = perf_counter()
        replies = []
        for first in range(0, len(prompts), concurrency):
            replies += run_wave(pipeline, prompts[first : first + concurrency], config)
        print(json.dumps([perf_counter() - start, replies]), flush=True)


if __name__ == "__main__":
    main()
