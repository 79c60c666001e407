"""Which of a Hub repository's files a model needs."""

import re
from collections.abc import Callable
from fnmatch import fnmatchcase
from pathlib import Path

from tokenmill.checkpoint.folder import NAMED_TEMPLATES, OPTIONAL_FILES, REQUIRED_FILES
from tokenmill.checkpoint.openvino import IR_FILES
from tokenmill.checkpoint.quantized.settings import SIDE_FILES
from tokenmill.checkpoint.shards import INDEX_FILE, choose_gguf, parts_of, weight_files
from tokenmill.errors import ModelLoadError

ADAPTER_WEIGHTS, ADAPTER_CONFIG = "adapter_model.safetensors", "adapter_config.json"
_CONFIG = REQUIRED_FILES[0]
_IR_PART = re.compile(r"(openvino_\w+)\.xml")
_IR_SIDE_FILES = ("openvino_config.json", "video_preprocessor_config.json")

# From the names of a repository's files to those wanted, less any safetensors shards. The first says what they are.
Choice = Callable[[list[str]], list[str]]


def model_files(place: str, quantization: str, listed: list[str]) -> list[str]:
    """`place` is what an error calls the repository."""

    def present(*names: str) -> list[str]:
        return [name for name in names if name in listed]

    common = present(*REQUIRED_FILES, *OPTIONAL_FILES) + [name for name in listed if fnmatchcase(name, NAMED_TEMPLATES)]
    if not quantization and _CONFIG in listed and present(*IR_FILES) and not present("model.safetensors", INDEX_FILE):
        stems = [match[1] for name in listed if (match := _IR_PART.fullmatch(name))]
        return common + present(*_IR_SIDE_FILES) + [stem + suffix for stem in stems for suffix in (".xml", ".bin")]
    missing = [name for name in REQUIRED_FILES if name not in listed]
    has_safetensors = not missing and any(name.endswith(".safetensors") for name in listed)
    if quantization or (not has_safetensors and any(name.lower().endswith(".gguf") for name in listed)):
        return parts_of(choose_gguf(place, listed, quantization))
    if missing:
        raise ModelLoadError(f"{place} has no {missing[0]}; choose a model in the Hugging Face format or GGUF")
    return common + present(INDEX_FILE, *SIDE_FILES)


def named_gguf_files(place: str, name: str, listed: list[str]) -> list[str]:
    ggufs = sorted(file for file in listed if file.lower().endswith(".gguf"))
    if name not in ggufs:
        fix = f"name one of {', '.join(ggufs)}" if ggufs else "choose a GGUF repository"
        raise ModelLoadError(f"{place} has no GGUF file named {name}; {fix}")
    return parts_of(name)


def adapter_files(place: str, listed: list[str]) -> list[str]:
    names = [ADAPTER_WEIGHTS, ADAPTER_CONFIG]
    if missing := [name for name in names if name not in listed]:
        raise ModelLoadError(f"{place} has no {missing[0]}; choose a PEFT adapter that is in safetensors")
    return names


def shards_beside(chosen: list[str], folder: Path, listed: list[str]) -> list[str]:
    """They can only be named once their index is in the folder."""
    is_safetensors = chosen[0] == _CONFIG and not any(name in chosen for name in IR_FILES)
    return weight_files(folder, listed) if is_safetensors else []


def needed_files(folder: Path, listed: list[str], choose: Choice) -> list[str]:
    """All that the model in `folder` needs, whether or not it is there."""
    chosen = choose(listed)
    return chosen + shards_beside(chosen, folder, listed)


def model_path(folder: Path, names: list[str]) -> Path:
    return folder if names[0] == _CONFIG else folder / names[0]
