"""A model's files may change at any time, and unloading frees all that was loaded."""

import asyncio
import gc
import os
import shutil
import weakref
from contextlib import suppress
from pathlib import Path

import pytest

from tests.support.adapters import save_adapter
from tests.support.checkpoints import copy
from tests.support.gguf_files import write_gguf
from tests.support.vision import asking, noise, save_vision_model
from tokenmill import LLM, ModelLoadError, SamplingParams, StructuredOutputsParams
from tokenmill.api.client import load
from tokenmill.api.inputs import Chat
from tokenmill.api.submission import BlockingSubmission
from tokenmill.backends.cpu import weights
from tokenmill.backends.cpu.weight_cache import WeightCache
from tokenmill.checkpoint.files import ModelFile
from tokenmill.options import AdapterSource, Options
from tokenmill.server.model_manager import ModelManager, Status
from tokenmill.server.model_plans import ModelPlan
from tokenmill.server.served_model import ServedModel

KINDS = ("safetensors", "gguf", "adapter", "draft", "vision")
CONSTRAINED = SamplingParams(
    temperature=0, max_tokens=4, logprobs=1, structured_outputs=StructuredOutputsParams(regex="[a-z]{8}")
)


@pytest.fixture(scope="module")
def originals(tiny, tmp_path_factory):
    """Holds a folder for each kind of file."""
    root = tmp_path_factory.mktemp("originals")
    copy(tiny, root / "safetensors")
    copy(tiny, root / "draft")
    (root / "gguf").mkdir()
    write_gguf(tiny, root / "gguf/model.gguf")
    save_adapter(tiny, root / "adapter", use_dora=True)
    save_vision_model(root / "vision", "qwen3_vl")
    return root


class Case:
    """Loads and uses a model that has one kind of file, from a copy that the test may damage."""

    def __init__(self, kind, originals, tmp_path):
        self.folder = copy(originals / kind, tmp_path / "files")
        [self.weights] = [path for path in self.folder.iterdir() if path.suffix in (".safetensors", ".gguf")]
        self.model = originals / "safetensors" if kind in ("adapter", "draft") else self.folder
        self.options = {"threads": 1, "weight_format": "int8"}
        if kind == "adapter":
            self.options["lora_modules"] = {"a": self.folder}
        if kind == "draft":
            draft = {"method": "draft_model", "model": str(self.folder), "num_speculative_tokens": 2}
            self.options["speculative_config"] = draft
        self.messages = asking("Hi", noise(24, 24)) if kind == "vision" else asking("Hi")
        if kind != "vision":
            self.messages[0]["content"] = "Hi"

    def open(self):
        return LLM(self.model, **self.options)

    def answer(self, llm):
        return llm.chat(self.messages, CONSTRAINED, lora="a" if "lora_modules" in self.options else None)[0].outputs


@pytest.fixture(params=KINDS)
def case(request, originals, tmp_path, monkeypatch):
    monkeypatch.setenv("TOKENMILL_CACHE", str(tmp_path / "cache"))
    return Case(request.param, originals, tmp_path)


@pytest.fixture
def no_collection():
    gc.disable()
    yield
    gc.enable()


def truncate(path):
    os.truncate(path, 0)


def overwrite(path):
    """Keeps the size, and sets the time since the file system's clock may not have ticked."""
    with path.open("r+b") as file:
        file.seek(-500, os.SEEK_END)
        file.write(bytes(500))
    os.utime(path, (0, 0))


def replace(path):
    overwrite(new := Path(shutil.copy(path, path.with_name("new"))))
    new.replace(path)


def test_weights_that_change_at_any_read_fail_the_load_and_spoil_no_cache_entry(case, monkeypatch):
    def damage_then_open(file):
        nonlocal reads_left
        reads_left -= file.path == case.weights
        if file.path == case.weights and reads_left == 0:
            damage(case.weights)
        return opened(file)

    cache, sound, opened, reads_left = WeightCache(), case.weights.read_bytes(), ModelFile.opened, 0
    monkeypatch.setattr(ModelFile, "opened", damage_then_open)
    case.open().close()
    num_reads, entries = -reads_left, {path: path.read_bytes() for path in cache.sizes()}
    moments = {1: replace, 2: truncate, num_reads // 2: overwrite, num_reads - 1: Path.unlink, num_reads: truncate}
    for moment, damage in moments.items():  # noqa: B007 (damage_then_open uses it)
        cache.clear()
        case.weights.write_bytes(sound)
        reads_left = moment
        with pytest.raises(ModelLoadError, match=f"{case.weights} changed after its load began"):
            case.open()
        assert all(path.read_bytes() == entries[path] for path in cache.sizes())


@pytest.mark.parametrize("name", ["config.json", "tokenizer.json", "chat_template.jinja"])
def test_another_file_that_changes_fails_the_load(folder, monkeypatch, name):
    def edit_then_load(*arguments):
        (folder / name).write_text("{}")
        return load_weights(*arguments)

    load_weights = weights.PackedWeights.load
    monkeypatch.setattr(weights.PackedWeights, "load", edit_then_load)
    with pytest.raises(ModelLoadError, match=f"{name} changed"):
        LLM(folder)


def paths_in_use():
    """Returns the text that names every file that this process has mapped or open."""
    links = []
    for descriptor in Path("/proc/self/fd").iterdir():
        with suppress(FileNotFoundError):
            links.append(str(descriptor.readlink()))
    return Path("/proc/self/maps").read_text() + "\n".join(links)


def test_a_loaded_model_needs_none_of_its_files(case, monkeypatch):
    with case.open() as cold, case.open() as warm, case.open() as reference:
        monkeypatch.setenv("TOKENMILL_CACHE_LIMIT", "0")
        with case.open() as uncached:
            expected = case.answer(reference)
            assert str(case.folder) not in paths_in_use()
            for path in case.folder.iterdir():
                truncate(path)
            shutil.rmtree(case.folder)
            assert case.answer(cold) == case.answer(warm) == case.answer(uncached) == expected


def test_a_later_adapter_needs_the_models_file_only_if_it_is_made_from_the_weights(originals, folder, tmp_path):
    save_adapter(folder, tmp_path / "plain")
    with LLM(folder) as llm:
        truncate(folder / "model.safetensors")
        assert llm._model.load_adapter(AdapterSource(tmp_path / "plain"))
        with pytest.raises(ModelLoadError, match=r"model\.safetensors changed"):
            llm._model.load_adapter(AdapterSource(originals / "adapter"))
        assert llm.generate("Hi", SamplingParams(max_tokens=1))


def our_objects():
    """Returns the objects of tokenmill's classes that exist, by their ids. Looking does not collect any."""
    return {id(found): found for found in gc.get_objects() if str(type(found).__module__).startswith("tokenmill.")}


def test_closing_frees_every_object_and_mapping_at_once(case, tmp_path, no_collection):
    with case.open() as llm:  # the first use fills the caches that all models share
        case.answer(llm)
    before = our_objects()
    with case.open() as llm:
        case.answer(llm)
    assert [found for key, found in our_objects().items() if key not in before] == [llm]
    assert str(tmp_path) not in paths_in_use()


def test_a_server_frees_a_model_that_it_unloads_or_fails_to_load(case, no_collection):
    def load_and_use():
        loaded = load(case.model, Options.from_keywords(case.options))
        parts.extend(map(weakref.ref, (loaded, loaded.engine, loaded.tokenizer)))
        with BlockingSubmission(loaded.engine, [loaded.prepare_chat(Chat(case.messages), CONSTRAINED)]) as updates:
            assert list(updates)
        return ServedModel(loaded, ["model"])

    def fail_late():
        (model := load_and_use()).loaded.engine.close()
        raise ModelLoadError(f"{model.names[0]} is no good")

    async def load_then_unload():
        manager = ModelManager(lambda: plans)
        await manager.update()
        plans.clear()
        await manager.update()
        while others := asyncio.all_tasks() - {asyncio.current_task()}:
            await asyncio.gather(*others)
        assert manager.statuses == {"a": Status("END"), "b": Status("END")}
        assert [part() for part in parts] == [None] * 6

    parts, plans = [], [ModelPlan("a", 1, load_and_use), ModelPlan("b", 1, fail_late)]
    asyncio.run(load_then_unload())
