"""Whatever happens to the cache of packed weights, the logits stay the same."""

import errno
import os
import re
import shutil
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil
import pytest

from onward_protocol import OnwardError
from onward_protocol.control import Quantization, WorkerConfig
from onward_protocol.hub import disk_cache, file_watch
from onward_worker import host
from onward_worker.tasks.generate.speculation import planner
from onward_worker.tasks.loading import load_runner
from onward_worker.weights import packed_cache
from onward_worker.weights.packing import Packer
from tests.checkpoints import SMOL_135M, flip_one_bit, rewrite_config, save_tiny_llama
from tests.launch import ONWARD, Server
from tests.worker.agreement import all_logits
from tests.worker.batches import load
from tests.worker.packers import write_quantized
from tests.worker.test_declared_weights import SAVERS


@pytest.fixture(autouse=True)
def _an_empty_cache(tmp_path_factory, monkeypatch):
    """But for the kernels, which would take long to compile."""
    kernels, home = disk_cache.folder("kernels"), tmp_path_factory.mktemp("cache")
    kernels.mkdir(parents=True, exist_ok=True)
    monkeypatch.setenv("XDG_CACHE_HOME", str(home))
    monkeypatch.setattr(packed_cache, "MIN_BYTES", 0)
    (home / "onward").mkdir()
    disk_cache.folder("kernels").symlink_to(kernels)
    yield
    shutil.rmtree(home)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_tiny_llama(tmp_path_factory.mktemp("model"), vocab_size=300)


def logits(folder, **options):
    return all_logits(load(str(folder), **options))


def uncached(folder, **options):
    return logits(folder, weight_cache_bytes=0, **options)


def files():
    return [entry.path for entry in disk_cache.entries()]


def forbid(monkeypatch, owner, name):
    monkeypatch.setattr(owner, name, lambda *_: pytest.fail(f"{name} was called"))


def save_gptq(folder):
    write_quantized(folder, "GPTQ, act-order", hidden_size=128, intermediate_size=256)
    return folder


@pytest.mark.parametrize("save", [*SAVERS.values(), save_gptq], ids=[*SAVERS, "GPTQ"])
def test_a_second_start_packs_nothing(save, tmp_path, monkeypatch):
    folder = save(tmp_path)
    expected = uncached(folder)
    assert not files()
    assert np.array_equal(logits(folder), expected)
    forbid(monkeypatch, Packer, "pack")
    assert np.array_equal(logits(folder), expected)
    assert len(files()) == 1


def test_the_self_draft_and_its_timings_are_kept(model, monkeypatch):
    config = WorkerConfig(model, address="", device="cpu", checks_tokenizer=False)
    load_runner(config)
    assert {entry.label for entry in disk_cache.entries()} == {model, f"{model}, self-draft"}
    forbid(monkeypatch, Packer, "pack")
    forbid(monkeypatch, planner, "_time")
    load_runner(config)


def test_a_copy_of_a_model_shares_its_entry(model, tmp_path):
    logits(model)
    logits(shutil.copytree(model, tmp_path / "copy"))
    assert len(files()) == 1


@pytest.mark.parametrize("change", ["weights", "config", "quantization", "dtype", "processor"])
def test_no_entry_serves_another_model_or_format(model, tmp_path, monkeypatch, change):
    monkeypatch.setattr(file_watch, "_REMEMBERED_BYTES", 0)
    folder, options = shutil.copytree(model, tmp_path / "copy"), {}
    logits(folder)
    match change:
        case "weights":
            flip_one_bit(folder / "model.safetensors")
        case "config":
            rewrite_config(folder, tie_word_embeddings=True)
        case "quantization":
            options = {"quantization": Quantization.INT8}
        case "dtype":
            options = {"dtype": "float32"}
        case "processor":
            monkeypatch.setattr(packed_cache, "TARGET", ("another", "processor", ""))
    assert np.array_equal(logits(folder, **options), uncached(folder, **options))
    assert len(files()) == 2


def test_a_damaged_entry_is_packed_again(model, capsys):
    expected, [path] = logits(model), files()
    whole, random = path.read_bytes(), np.random.default_rng(0)
    places = [0, len(whole) - 1, len(whole) - 20, *random.integers(len(whole), size=3)]
    flipped = [whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :] for at in places]
    for content in (*flipped, b"", whole[:5], whole[: len(whole) // 2], whole + b"\0"):
        path.unlink()
        path.write_bytes(content)
        assert np.array_equal(logits(model), expected)
        assert "packing again" in capsys.readouterr().err
        assert len(path.read_bytes()) == len(whole)


def test_a_damaged_entry_that_cannot_be_removed_is_not_used(model, monkeypatch):
    def refuse(*_, **__):
        raise OSError(errno.EROFS, os.strerror(errno.EROFS))

    expected, [path] = logits(model), files()
    whole = path.read_bytes()
    path.unlink()
    path.write_bytes(whole[:1000] + bytes(20_000) + whole[21_000:])
    monkeypatch.setattr(Path, "unlink", refuse)
    assert np.array_equal(logits(model), expected)


def test_an_entry_under_another_name_is_refused(model):
    expected, [default] = logits(model), files()
    logits(model, quantization=Quantization.INT8)
    [other] = set(files()) - {default}
    other.replace(default)
    assert np.array_equal(logits(model), expected)


@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EROFS])
def test_a_failed_write_costs_only_time(model, monkeypatch, capsys, code):
    def fail(file, _):
        file.write(b"a start")
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(packed_cache, "_write_chunks", fail)
    assert np.array_equal(logits(model), uncached(model))
    assert os.strerror(code) in capsys.readouterr().err
    assert not files()


def test_a_cache_folder_that_cannot_be_made_costs_only_time(model):
    disk_cache.folder("weights").touch()
    disk_cache.folder("notes").touch()
    assert np.array_equal(logits(model), uncached(model))


def test_the_least_recently_used_entry_makes_way(model, capsys):
    logits(model)
    [default] = files()
    limit = {"weight_cache_bytes": 2 * default.stat().st_size}
    logits(model, quantization=Quantization.INT8, **limit)
    [int8] = set(files()) - {default}
    os.utime(default, (0, 0))
    os.utime(int8, (1, 1))
    logits(model, **limit)
    logits(model, quantization=Quantization.INT4, **limit)
    assert len(kept := files()) == 2
    assert default in kept

    logits(model, dtype="float32", weight_cache_bytes=1000)
    assert "--weight-cache-bytes" in capsys.readouterr().err
    assert files() == kept


@pytest.mark.parametrize("keys", ["aa", "ab"])
def test_workers_that_save_at_once_keep_to_the_limit(model, monkeypatch, keys):
    logits(model)
    [path] = files()
    weights, limit = packed_cache.PackedCache(0).open(path.name), path.stat().st_size * 3 // 2
    disk_cache.clear()
    write, both, written = packed_cache._write, threading.Barrier(2), []

    def write_together(path, pieces):
        with suppress(threading.BrokenBarrierError):
            both.wait(0.5)
        written.append(path.name)
        write(path, pieces)

    monkeypatch.setattr(packed_cache, "_write", write_together)
    with ThreadPoolExecutor() as threads:
        assert all(
            threads.map(lambda k: packed_cache.PackedCache(limit).save(k, "", weights), keys)
        )
    assert sorted(written) == sorted(set(keys))
    assert len(files()) == 1


def test_a_suspended_writer_does_not_stop_another_start(model, monkeypatch):
    monkeypatch.setattr(disk_cache, "_TURN_SECONDS", 0.1)
    with disk_cache.writing_weights():
        logits(model)
    assert len(files()) == 1


def test_a_disk_is_never_filled(model, monkeypatch):
    usage = shutil.disk_usage(model)._replace(total=10**9, free=10**8)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    logits(model)
    assert not files()


def test_only_an_abandoned_write_is_removed(model):
    disk_cache.folder("weights").mkdir()
    old, recent = (disk_cache.folder("weights") / f"{n}{disk_cache.PARTIAL}" for n in "ab")
    old.touch()
    recent.touch()
    os.utime(old, (0, 0))
    os.utime(recent, (time.time() + 3600,) * 2)
    logits(model)
    assert (old.exists(), recent.exists()) == (False, True)


def test_a_damaged_note_is_forgotten():
    disk_cache.remember("key", [1.5])
    assert disk_cache.recall("key") == [1.5]
    path = disk_cache.folder("notes") / "key"
    for content in (path.read_bytes().replace(b"1.5", b"2.5"), b"", b"\xff"):
        path.write_bytes(content)
        assert disk_cache.recall("key") is None


def test_the_command_lists_and_clears_while_a_model_runs(model):
    def onward(*arguments):
        return subprocess.check_output([ONWARD, *arguments], text=True).splitlines()

    runner = load(model, dtype="float16", quantization=Quantization.INT8)
    expected = all_logits(runner)
    entry, total = onward("cache")
    assert entry.endswith(f"  {model}, float16, int8")
    assert total.endswith(f" MB  in {disk_cache.folder('weights')}")
    assert onward("cache", "clear")[0].startswith("Removed")
    assert not files()
    assert np.array_equal(all_logits(runner), expected)


@pytest.mark.parametrize(
    ("share", "advice"),
    [(0.98, "--quantization int8 would fit"), (0.8, "int4 would fit"), (0.4, "no --quantization")],
)
def test_a_model_that_is_too_large_names_what_would_fit(monkeypatch, share, advice):
    monkeypatch.setattr(host, "memory_share", lambda: 1)
    with pytest.raises(OnwardError, match="too little memory") as refusal:
        load(SMOL_135M)
    needed = float(re.search(r"at least ([\d.]+) MB", str(refusal.value))[1]) * 1e6
    monkeypatch.setattr(host, "memory_share", lambda: int(share * needed))
    with pytest.raises(OnwardError, match=advice):
        load(SMOL_135M)


def test_weights_that_leave_no_room_for_the_cache_name_what_would_fit(monkeypatch):
    free = iter([200_000_000])
    monkeypatch.setattr(host, "memory_share", lambda: next(free, 1_000_000))
    with pytest.raises(OnwardError, match=r"needs a KV cache.*--quantization int\d would fit"):
        load(SMOL_135M, max_model_len=256, weight_cache_bytes=0)


@pytest.mark.slow
def test_replicas_map_one_file_and_each_rank_its_own():
    def mapped(server):
        children = psutil.Process(server.process.pid).children(recursive=True)
        workers = [child for child in children if child.name().startswith("onward-worker")]
        paths = [{Path(region.path) for region in worker.memory_maps()} for worker in workers]
        return [frozenset(own & set(files())) for own in paths]

    def start(flag):
        with Server(SMOL_135M, flag, 2, "--speculate", "off") as server:
            reply = server.complete("The capital of France is", max_tokens=4, logprobs=1)
            return mapped(server), reply.choices[0]

    (first, second), _ = start("--data-parallel-size")
    assert first == second == set(files())
    assert len(first) == 1
    (first, second), reply = started = start("--tensor-parallel-size")
    assert len(first) == len(second) == len(first - second) == 1
    assert start("--tensor-parallel-size") == started
    assert "Paris" in reply.text
