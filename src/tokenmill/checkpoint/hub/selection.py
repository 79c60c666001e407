"""Selects the files of a Hub repository that a model needs."""

import re
from collections.abc import Callable, Collection
from fnmatch import fnmatchcase
from pathlib import Path

from tokenmill.checkpoint import sentence_transformers, shards
from tokenmill.checkpoint.folder import NAMED_TEMPLATES, OPTIONAL_FILES, REQUIRED_FILES, TOKENIZER_FILES
from tokenmill.checkpoint.gguf.pairing import is_mmproj, may_have_mmproj, mmproj_names
from tokenmill.checkpoint.hub.names import NAMED_FORMATS
from tokenmill.checkpoint.openvino import IR_FILES
from tokenmill.checkpoint.quantized.settings import SIDE_FILES
from tokenmill.errors import ModelLoadError

ADAPTER_WEIGHTS, ADAPTER_CONFIG = "adapter_model.safetensors", "adapter_config.json"
_CONFIG = REQUIRED_FILES[0]
_IR_PART = re.compile(r"(openvino_\w+)\.xml")
_IR_SIDE_FILES = ("openvino_config.json", "video_preprocessor_config.json")

# It picks the wanted files, apart from safetensors shards, from all of a repository's. The first shows the format.
FileSelector = Callable[[list[str]], list[str]]


def model_files(source: str, tag: str, listed: list[str]) -> list[str]:
    """Chooses safetensors, or else OpenVINO IR, or else GGUF. `source` is what an error calls the repository."""

    def present(*names: str) -> list[str]:
        return [name for name in names if name in listed]

    if tag.lower() not in ("", *NAMED_FORMATS) or means_gguf(listed):
        return shards.parts_of(shards.choose_gguf(source, listed, tag))
    refuse_adapter(source, listed)
    if missing := [name for name in REQUIRED_FILES if name not in listed]:
        raise ModelLoadError(f"{source} has no {missing[0]}; choose a model in the Hugging Face format or GGUF")
    tokenizers = present(*TOKENIZER_FILES)
    if not tokenizers:
        raise ModelLoadError(
            f"{source} has no tokenizer: none of {', '.join(TOKENIZER_FILES)}; choose a repository that has one"
        )
    # tokenizer.json makes the other layouts needless, and each of them may take tens of megabytes.
    unread = [*tokenizers[1:], "merges.txt"] if tokenizers[0] == "tokenizer.json" else []
    common = [name for name in present(*REQUIRED_FILES, *OPTIONAL_FILES) if name not in unread]
    common += [name for name in listed if fnmatchcase(name, NAMED_TEMPLATES)]
    common += present(*sentence_transformers.FILES) + list(filter(sentence_transformers.MODULE_FILE.fullmatch, listed))
    if present(*IR_FILES) and not present("model.safetensors", shards.INDEX_FILE):
        stems = [match[1] for name in listed if (match := _IR_PART.fullmatch(name))]
        return common + present(*_IR_SIDE_FILES) + [stem + suffix for stem in stems for suffix in (".xml", ".bin")]
    shards.require_safetensors(source, listed)
    return common + present(shards.INDEX_FILE, *SIDE_FILES)


def means_gguf(names: Collection[str]) -> bool:
    """Tells whether these files hold GGUF, and no model in the Hugging Face format. A config alone is no model."""
    has_settings = all(name in names for name in REQUIRED_FILES) and any(name in names for name in TOKENIZER_FILES)
    has_weights = shards.has_safetensors(names) or any(name in names for name in IR_FILES)
    return bool(shards.gguf_models(names)) and not (has_settings and has_weights)


def refuse_adapter(source: str, names: Collection[str]) -> None:
    """Raises if these files are an adapter that was given in place of a model."""
    if ADAPTER_CONFIG in names and not (shards.has_safetensors(names) or any(name in names for name in IR_FILES)):
        raise ModelLoadError(
            f"{source} is a PEFT adapter; give its base model as the model, and this with `lora_modules`"
        )


def named_gguf_files(source: str, name: str, listed: list[str]) -> list[str]:
    ggufs = sorted(file for file in listed if file.lower().endswith(".gguf"))
    if name not in ggufs:
        fix = f"name one of {', '.join(ggufs)}" if ggufs else "choose a GGUF repository"
        raise ModelLoadError(f"{source} has no GGUF file named {name}; {fix}")
    return shards.parts_of(name)


def adapter_files(source: str, subfolder: str, listed: list[str]) -> list[str]:
    """Chooses PEFT's weights and config, or else a GGUF file. PEFT saves an adapter with a name in a subfolder."""
    folders = sorted(name.removesuffix(ADAPTER_CONFIG) for name in listed if Path(name).name == ADAPTER_CONFIG)
    prefix = f"{subfolder}/" if subfolder else folders[0] if len(folders) == 1 else ""
    if prefix not in folders and shards.gguf_models(listed) and (subfolder or not folders):
        models = shards.gguf_models(listed)
        if len(models) > 1 and not subfolder:  # they may be different adapters, or an adapter and its base
            raise ModelLoadError(f"{source} has several GGUF files; name one of {', '.join(models)}")
        return [shards.choose_gguf(source, listed, subfolder)]
    if prefix not in folders:
        fix = f"name one of its subfolders {', '.join(folders)}" if any(folders) else "choose a PEFT adapter"
        raise ModelLoadError(f"{source} has no {prefix}{ADAPTER_CONFIG}; {fix}")
    if prefix + ADAPTER_WEIGHTS in listed:
        return [prefix + ADAPTER_WEIGHTS, prefix + ADAPTER_CONFIG]
    if f"{prefix}adapter_model.bin" in listed:
        raise ModelLoadError(f"{source} has only pickled weights, which are never read; save them as safetensors")
    raise ModelLoadError(f"{source} has no {prefix}{ADAPTER_WEIGHTS}; choose a PEFT adapter that has its weights")


def shards_beside(chosen: list[str], folder: Path, listed: list[str]) -> list[str]:
    """Returns the safetensors shards that go with the chosen files. Their index must already be in the folder."""
    is_safetensors = chosen[0] == _CONFIG and not any(name in chosen for name in IR_FILES)
    return shards.weight_files(folder, listed) if is_safetensors else []


def optional_files(chosen: list[str], folder: Path, listed: list[str], *, with_mmproj: bool) -> list[str]:
    """Returns the files that a GGUF model runs without: its MTP head, and its vision encoder."""
    if not chosen[0].lower().endswith(".gguf") or is_mmproj(chosen[0]):
        return []
    names = [shards.choose_mtp_file(chosen[0], listed)]
    names += list(mmproj_names(chosen[0], listed))[:1] if with_mmproj and may_have_mmproj(folder / chosen[0]) else []
    return [name for name in names if name and name not in chosen]


def needed_files(folder: Path, listed: list[str], choose: FileSelector) -> list[str]:
    """Returns all the files that the model in `folder` needs, whether or not they are there."""
    chosen = choose(listed)
    return chosen + shards_beside(chosen, folder, listed)


def model_path(folder: Path, names: list[str]) -> Path:
    return folder if names[0] == _CONFIG else folder / names[0]
