"""Reads a model's folder in the Hugging Face layout as a checkpoint."""

from dataclasses import replace
from pathlib import Path

from tokenmill.checkpoint import sentence_transformers
from tokenmill.checkpoint.checkpoint import Checkpoint
from tokenmill.checkpoint.config import Config
from tokenmill.checkpoint.files import WatchedFile, read_text
from tokenmill.checkpoint.openvino import check_ir, ir_files, is_ir
from tokenmill.checkpoint.quantized.settings import read_quantization
from tokenmill.checkpoint.safetensors import read_safetensors
from tokenmill.checkpoint.tensors import Tensors
from tokenmill.checkpoint.tokenizer import reading

# What is read beside the weights. A download leaves out any file that is not named here.
REQUIRED_FILES = ("config.json",)
TOKENIZER_FILES = reading.VOCABULARY_FILES  # any one of them will do
OPTIONAL_FILES = (
    *(*TOKENIZER_FILES, "merges.txt", "added_tokens.json"),
    *("generation_config.json", "tokenizer_config.json", "special_tokens_map.json"),
    *("chat_template.jinja", "chat_template.json", "processor_config.json", "preprocessor_config.json"),
)
NAMED_TEMPLATES = "additional_chat_templates/*.jinja"


def read_folder(name: str, folder: Path) -> Checkpoint:
    paths = [folder / file_name for file_name in (*REQUIRED_FILES, *OPTIONAL_FILES)]
    files = [WatchedFile(path) for path in (*paths, *folder.glob(NAMED_TEMPLATES), *ir_files(folder))]
    config = Config.read(folder / "config.json")
    if holds_ir := is_ir(folder):
        check_ir(folder)
    tokenizer = reading.read_tokenizer(folder, config)
    tensors = Tensors(str(folder), {}) if holds_ir else read_safetensors(folder, read_quantization(folder, config))
    return Checkpoint(
        name=name,
        config=config,
        generation_config=Config.read(folder / "generation_config.json", required=False),
        tokenizer_json=tokenizer.tokenizer_json,
        tokenizer_config=read_tokenizer_config(folder).with_defaults(tokenizer.default_tokens),
        tokenizer_settings=tokenizer.settings,
        tensors=tensors,
        files=[*files, *tensors.files],
        ir_folder=folder if holds_ir else None,
        processor_config=read_processor_config(folder),
    )


def with_pooling(checkpoint: Checkpoint, folder: Path) -> Checkpoint:
    """Adds what sentence-transformers' files say, if the folder has any."""
    files = [*checkpoint.files, *map(WatchedFile, sentence_transformers.pooling_paths(folder))]
    pooling = sentence_transformers.read_pooling(folder, checkpoint.config, checkpoint.tokenizer_config)
    files += [file for module in pooling.modules for file in module.tensors.files]
    return replace(checkpoint, pooling=pooling, files=files)


def read_tokenizer_config(folder: Path) -> Config:
    """Merges the files that give special tokens and chat templates, in transformers' order of precedence."""
    saved, token_map = reading.read_configs(folder)
    values = {**saved.values, **token_map.values}
    if templates := _template_files(folder):
        values["chat_template"] = templates
    elif "chat_template" not in saved:  # older vision models keep theirs with the processor
        values["chat_template"] = Config.read(folder / "chat_template.json", required=False).get("chat_template")
    return Config(saved.source, values)


def read_processor_config(folder: Path) -> Config:
    """Reads the image processor's config, which newer models nest in processor_config.json."""
    nested = Config.read(folder / "processor_config.json", required=False).section("image_processor")
    return nested if nested.values else Config.read(folder / "preprocessor_config.json", required=False)


def _template_files(folder: Path) -> dict[str, str]:
    paths = {"default": folder / "chat_template.jinja"} | {path.stem: path for path in folder.glob(NAMED_TEMPLATES)}
    return {name: read_text(path) for name, path in paths.items() if path.exists()}
