"""Gathers a folder's named tokens and chat templates, which several files may give, into one config."""

from pathlib import Path

from tokenmill.checkpoint.config import Config
from tokenmill.checkpoint.files import read_text


def read_tokenizer_config(folder: Path) -> Config:
    """The files have the precedence that transformers gives them."""
    own = Config.read(folder / "tokenizer_config.json", required=False)
    values = dict(own.values)
    if "added_tokens_decoder" not in own:  # saved before the config held the tokens itself
        values |= Config.read(folder / "special_tokens_map.json", required=False).values
    if templates := _template_files(folder):
        values["chat_template"] = templates
    elif "chat_template" not in own:  # older vision models keep theirs with the processor
        values["chat_template"] = Config.read(folder / "chat_template.json", required=False).get("chat_template")
    return Config(own.source, values)


def _template_files(folder: Path) -> dict[str, str]:
    paths = {"default": folder / "chat_template.jinja"}
    paths |= {path.stem: path for path in folder.glob("additional_chat_templates/*.jinja")}
    return {name: read_text(path) for name, path in paths.items() if path.exists()}
