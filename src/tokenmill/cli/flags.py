"""Defines the argument parser and the flags that the commands share."""

import argparse
import json
import sys
from collections.abc import Callable, Sequence
from dataclasses import fields
from typing import Any, NoReturn

from tokenmill import validation
from tokenmill.api.llm import LLM
from tokenmill.cli.adapter_flags import AddAdapter
from tokenmill.cli.reporting import report, report_failure
from tokenmill.errors import InvalidInputError
from tokenmill.options import DEVICES, KV_CACHE_DTYPES, PIPELINE_TYPES, TASKS, WEIGHT_FORMATS, Options
from tokenmill.resources import parse_bytes
from tokenmill.sampling_params import SamplingParams


class UsageParser(argparse.ArgumentParser):
    """Reports a mistake on one line, followed by the usage."""

    def error(self, message: str) -> NoReturn:
        report(message)
        self.print_usage(sys.stderr)
        raise SystemExit(2)


class Parser(UsageParser):
    """Parses the model and the engine's options. A value may start with a dash, and the last repeat wins."""

    def __init__(self, command: str, usage: str, description: str | None) -> None:
        super().__init__(f"tokenmill {command}", f"%(prog)s {usage}", description, allow_abbrev=False)
        self.add_argument("--model", help="a name from `tokenmill list`, a Hub id or a path; may be the first argument")
        self.add_argument("--weight-format", type=str.lower, choices=WEIGHT_FORMATS, help="(default: stored)")
        self.add_argument("--max-model-len", type=count, metavar="N", help="the context (default: the model's)")
        self.add_argument("--threads", type=count, metavar="N", help="(default: the cores that this process may use)")

    def parse(self, arguments: Sequence[str], *, max_words: int = 0, needs_model: bool = True) -> argparse.Namespace:
        """Parses the arguments. Up to `max_words` that are no flags may follow the model, and become `words`."""
        _add_engine_flags(self)  # only now, so that the help shows a command's own flags first
        _add_image_flags(self)
        joined: list[str] = []
        positional: list[str] = []
        words = iter(arguments)
        takes_more = False
        for word in words:
            # argparse has no public way to look up a flag.
            action = self._option_string_actions.get(word.partition("=")[0])
            takes_more = isinstance(action, AddAdapter) or (takes_more and not word.startswith("-"))
            if action is None and takes_more and (positional or "=" in word or word.startswith("{")):
                joined.append(f"--lora-modules={word}")  # vLLM lists several after one flag
            elif action is None:
                if word.startswith("-") or len(positional) > max_words:
                    self.error(f"unknown argument '{word}'")
                positional.append(word)
            elif action.nargs == 0 or "=" in word:
                joined.append(word)
            elif (value := next(words, None)) is None:
                self.error(f"missing value for '{word}'")
            else:
                joined.append(f"{word}={value}")
        args = self.parse_args(joined)
        if args.model is None and positional:
            args.model = positional.pop(0)
        if len(positional) > max_words:
            self.error(f"unknown argument '{positional[0]}'")
        args.words = positional
        if args.device not in (None, *DEVICES):
            self.error(f"unknown --device '{args.device}' (expected auto, cpu, or cuda)")
        if not args.model and (needs_model or args.model == ""):
            self.error("--model <dir> is required")
        return args

    def _get_values(self, action: argparse.Action, arg_strings: list[str]) -> Any:
        """Keeps "--" as a flag's value. Older versions of argparse drop it, and offer no public hook for that."""
        if arg_strings != ["--"]:
            return super()._get_values(action, arg_strings)
        value = self._get_value(action, "--")
        self._check_value(action, value)
        return value


def _add_engine_flags(parser: Parser) -> None:
    add = parser.add_argument_group("engine").add_argument
    switch = argparse.BooleanOptionalAction
    add("--task", type=str.lower, choices=TASKS, help="what the model is for (default: auto, from its files)")
    add("--pooler-config", type=json_object, metavar="JSON", help='for embeddings, as in {"pooling_type": "MEAN"}')
    add("--device", type=str.lower, metavar="{auto,cpu,cuda}", help="(default: auto)")
    add("--max-prompt-len", type=count, metavar="N", help="refuse longer prompts (default: the context)")
    add("--max-num-seqs", type=count, metavar="N", help="sequences that run at once (default: 256)")
    add("--max-num-batched-tokens", type=count, metavar="N", help="tokens in a step (default: 256; GPU: 2048)")
    add("--enable-prefix-caching", action=switch, help="reuse the work on shared prefixes (default: on)")
    add(
        "--prefix-cache-disk",
        type=cap,
        metavar="SIZE",
        help="keep prefixes on disk too, up to this; 0 is off (default: 10GiB in serve and chat, otherwise 0)",
    )
    add("--enable-chunked-prefill", action=switch, help="spread long prompts over steps (default: on)")
    add(
        "--kv-cache-memory",
        "--kv-cache-memory-bytes",
        dest="kv_cache_memory_bytes",
        type=size,
        metavar="BYTES",
        help="fix the KV cache's size, such as 2GiB (default: it grows as needed, or fills the GPU)",
    )
    add("--kv-cache-tokens", type=count, metavar="N", help="fix the KV cache's size in tokens instead")
    add(
        "--kv-cache-dtype",
        "--kv-cache-precision",
        type=kv_type,
        choices=KV_CACHE_DTYPES,
        help="(default: auto, which is i16 on x86 and otherwise f16)",
    )
    add("--chat-template", metavar="FILE", help="a Jinja file, or the template itself (default: the model's)")
    add(
        "--tool-parser",
        "--tool-call-parser",
        type=str.lower,
        metavar="NAME",
        help="or none (default: from the template)",
    )
    add("--reasoning-parser", type=str.lower, metavar="NAME", help="or none (default: from the template)")
    add("--enable-tool-guided-generation", action=switch, help="hold every call to its tool's schema (default: off)")
    add("--revision", metavar="NAME", help="a Hub model's branch, tag or commit (default: main)")
    add_place_flags(add)
    add("--tokenizer-config", metavar="FILE", help="take the chat template and special tokens from this file")
    add("--gpu-memory-utilization", type=float, metavar="SHARE", help="of a GPU's memory, in all (default: 0.92)")
    add("--enable-speculation", action=switch, help="guess tokens ahead, for the same answer sooner (default: on)")
    add("--speculative-config", type=json_object, metavar="JSON", help="with the method ngram, draft_model or mtp")
    add("--draft-source-model", metavar="MODEL", help="speculate with this smaller model")
    add("--lora-modules", action=AddAdapter, metavar="[NAME=]PATH[:ALPHA]", help="LoRA adapters; may be repeated")
    add("--best-of-limit", type=int, metavar="N", help="the widest beam search (default: 20)")
    add("--pipeline-type", type=str.upper, choices=PIPELINE_TYPES, help="LM and VLM do not batch (default: AUTO)")
    add("--target-device", metavar="NAME", help="for an OpenVINO IR model: CPU, GPU, NPU... (default: CPU)")
    add("--plugin-config", type=json_object, metavar="JSON", help="for an OpenVINO IR model: its plugin's properties")
    add("--tensor-parallel-size", "-tp", type=int, metavar="N", help="ranks that share each layer (default: 1)")
    add("--pipeline-parallel-size", "-pp", type=int, metavar="N", help="stages of consecutive layers (default: 1)")
    add("--ray-address", metavar="HOST:PORT", help="run the ranks on this Ray cluster; auto finds one on this machine")


def add_place_flags(add: Callable[..., object]) -> None:
    add("--download-dir", metavar="DIR", help="where Hub models are kept (default: the Hub's cache)")
    add("--models-dir", action="append", metavar="DIR", help="a further folder to find models in; may be repeated")


def _add_image_flags(parser: Parser) -> None:
    add = parser.add_argument_group("images").add_argument
    add("--language-model-only", action=argparse.BooleanOptionalAction, help="load no vision encoder")
    add("--mmproj", metavar="FILE", help="a GGUF model's vision encoder (default: the one beside the model)")
    add("--limit-mm-per-prompt", type=json_object, metavar="JSON", help='in a request (default: {"image": 64})')
    add("--mm-processor-kwargs", type=json_object, metavar="JSON", help='their size, as in {"max_pixels": 1000000}')
    add("--allowed-media-domains", type=names, metavar="LIST", help="hosts to fetch them from, or all (default: none)")
    add("--allowed-local-media-path", metavar="DIR", help="a folder whose files requests may name (default: none)")


def add_sampling_flags(parser: Parser, **defaults: float) -> None:
    """Adds the sampling flags. One without a default leaves its value to the model's generation_config.json."""
    group = parser.add_argument_group("sampling")

    def add(flag: str, value_type: type, meaning: str, *aliases: str) -> None:
        default = defaults.get(flag[2:].replace("-", "_"))
        note = "" if default is None else f" (default: {default:g})"
        group.add_argument(flag, *aliases, type=value_type, default=default, metavar="N", help=meaning + note)

    add("--max-tokens", int, "the longest answer; 0 goes on to the end of the context")
    add("--temperature", float, "0 is greedy")
    add("--top-p", float, "keep the likeliest tokens that add up to this")
    add("--top-k", int, "keep this many tokens; 0 keeps all")
    add("--min-p", float, "drop tokens less likely than this times the best")
    add("--typical-p", float, "keep the most typical tokens that add up to this; 1 keeps all", "--typical")
    add("--top-n-sigma", float, "keep logits within this many standard deviations of the best", "--top-nsigma")
    add("--xtc-probability", float, "the chance that XTC drops the likeliest tokens")
    add("--xtc-threshold", float, "XTC drops all but the last of the tokens this likely (default: 0.1)")
    add("--repetition-penalty", float, "above 1 discourages tokens seen before", "--repeat-penalty")
    add("--presence-penalty", float, "taken from the logit of a token that was generated before")
    add("--frequency-penalty", float, "the same, for each time that it was")
    add("--repeat-last-n", int, "these three penalties see only so many of the latest tokens; -1 is all")
    add("--dry-multiplier", float, "above 0, DRY discourages tokens that would extend a repeat")
    add("--dry-base", float, "DRY's penalty grows by this factor with each token (default: 1.75)")
    add("--dry-allowed-length", int, "the longest repeat that DRY allows (default: 2)")
    add("--dry-penalty-last-n", int, "DRY sees only so many of the latest tokens; -1 is the most, 32768 (default: 64)")
    group.add_argument(
        "--dry-sequence-breaker",
        "--dry-sequence-breakers",
        dest="dry_sequence_breakers",
        action="append",
        metavar="TEXT",
        help='ends a repeat; may be repeated, or be none (default: a newline, :, " and *)',
    )
    group.add_argument("--bad-words", action="append", metavar="TEXT", help="never write this; may be repeated")
    add("--seed", int, "makes sampling repeatable")
    add("--best-of", int, "above 1, search with this many beams")
    add("--length-penalty", float, "a beam's logprob is divided by its length to this power")
    group.add_argument("--stop", action="append", metavar="TEXT", help="end before this text; may be repeated")
    group.add_argument("--ignore-eos", action="store_true", help="go on past the end of the answer")


def sampling_params(args: argparse.Namespace) -> SamplingParams:
    values = values_for(args, SamplingParams)
    if values.get("max_tokens", 1) <= 0:
        values["max_tokens"] = sys.maxsize
    if values.get("temperature", 0) < 0:
        values["temperature"] = 0
    while "none" in (breakers := values.get("dry_sequence_breakers", ())):  # as in llama.cpp, it clears the list
        values["dry_sequence_breakers"] = breakers[breakers.index("none") + 1 :]
    return SamplingParams(**values)


def options(args: argparse.Namespace) -> Options:
    return Options(**values_for(args, Options))


def load_model(args: argparse.Namespace) -> LLM:
    report(f"loading model from {args.model}")
    with report_failure("model load"):
        return LLM(args.model, **values_for(args, Options))


def values_for(args: argparse.Namespace, target: type) -> dict[str, Any]:
    """Returns the flags that were set and are fields of the dataclass `target`."""
    values = {field.name: getattr(args, field.name, None) for field in fields(target)}
    return {name: value for name, value in values.items() if value is not None}


# argparse names these functions in its messages: "invalid size value".


def count(text: str) -> int | None:
    """Parses a count, in which 0 leaves the number to the engine."""
    return int(text) or None


def size(text: str) -> int | None:
    return parse_bytes(text) or None


def cap(text: str) -> int:
    """Parses a size, in which 0 turns something off."""
    return parse_bytes(text)


def kv_type(text: str) -> str:
    """Parses a KV cache type. Each of vLLM's types stands for ours of the same width."""
    name = text.lower()
    if nearest := {"bfloat16": "f16", "fp8": "u8", "fp8_e4m3": "u8"}.get(name):
        report(f"the KV cache will be {nearest}, which is as wide as {name}")
    return nearest or name


def json_object(text: str) -> dict[str, Any] | None:
    try:
        return validation.json_object("its value", text)
    except InvalidInputError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def names(text: str) -> list[str]:
    """Parses a list of names that is separated by commas or written as JSON."""
    listed = json.loads(text) if text.lstrip().startswith("[") else text.split(",")
    return [word for name in listed if (word := str(name).strip().rstrip("/"))]
