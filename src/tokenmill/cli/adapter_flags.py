"""Parses `--lora-modules`, and `--lora`, which chooses among them."""

import argparse
import json
import re
from pathlib import Path
from typing import Any

_SPELLING = re.compile(r"(?:([^=]*)=)?(.*?)(?::([-+]?(?:\d+\.?\d*|\.\d+)))?", re.DOTALL)


class AddAdapter(argparse.Action):
    """Adds an adapter from [NAME=]PATH[:ALPHA], or from vLLM's JSON with a name and a path."""

    def __call__(self, _: object, args: argparse.Namespace, text: Any, flag: str | None = None) -> None:
        name, source = self._from_json(text) if text.lstrip().startswith("{") else _from_spelling(text)
        args.lora_modules = args.lora_modules or {}
        if args.lora_modules.setdefault(name, source) != source:
            raise argparse.ArgumentError(self, f"two adapters are named {name!r}; name them with NAME=PATH")

    def _from_json(self, text: str) -> tuple[str, dict[str, object]]:
        try:
            source = json.loads(text)
            source.pop("base_model_name", None)
            return str(source.pop("name")), source
        except (ValueError, KeyError, RecursionError):
            raise argparse.ArgumentError(self, "JSON must be an object with a name and a path") from None


def _from_spelling(text: str) -> tuple[str, dict[str, object]]:
    match = _SPELLING.fullmatch(text)
    assert match
    name, path, alpha = match.groups()
    stem = re.sub(r"(?i)\.(safetensors|gguf)$", "", Path(path).absolute().name)  # a folder's name may have dots
    return stem if name is None else name, {"path": path, "alpha": float(alpha or 1)}


def add_adapter_choice(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--lora", metavar="NAME", help="which of --lora-modules to use (default: the only one)")


def chosen_adapter(parser: argparse.ArgumentParser, args: argparse.Namespace) -> str | None:
    names: list[str] = list(args.lora_modules or ())
    name: str | None = names[0] if args.lora is None and len(names) == 1 else args.lora
    if (names or name) and name not in names:
        parser.error(f"--lora must name one of --lora-modules: {', '.join(names) or 'none were given'}")
    return name
