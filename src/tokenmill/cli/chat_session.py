"""Holds a conversation in the terminal, and obeys its slash commands."""

import argparse
import difflib
import json
import sys
import time
from contextlib import closing, suppress
from dataclasses import replace
from pathlib import Path

from tokenmill.api.defaults import OLLAMA_OPTIONS
from tokenmill.api.llm import LLM
from tokenmill.api.model_card import read_card
from tokenmill.api.tasks import require_task
from tokenmill.checkpoint.files import user_path
from tokenmill.checkpoint.local.catalog import read_catalog
from tokenmill.checkpoint.opening import locate
from tokenmill.cli import flags
from tokenmill.cli.chat_display import open_display
from tokenmill.cli.images import image_error_labels, user_message
from tokenmill.cli.reporting import CommandError, report
from tokenmill.errors import ContextLengthError, InvalidInputError, TokenmillError, renaming
from tokenmill.models.building import check_runnable
from tokenmill.spelling import FLAGS
from tokenmill.text.messages import Message

HELP = "/help lists the commands, /bye leaves, Alt-Enter adds a line, and Ctrl-C stops an answer"
_COMMANDS = {
    "image": "PATH sends an image with your next message",
    "model": "NAME goes on with another model; alone, it lists them",
    "set": "NAME VALUE changes system, think or a sampling setting such as temperature; alone, it shows them",
    "clear": "starts over",
    "help": "shows this; start a message with // to send a word with one slash",
    "bye": "leaves, as /exit and Ctrl-D do",
}
_SETTINGS = (
    *("temperature", "top_p", "top_k", "min_p", "max_tokens", "seed", "stop"),
    *("repetition_penalty", "repeat_last_n", "presence_penalty", "frequency_penalty", "bad_words"),
    *("typical_p", "top_n_sigma", "xtc_probability", "xtc_threshold"),
    *("dry_multiplier", "dry_base", "dry_allowed_length", "dry_penalty_last_n", "dry_sequence_breakers"),
)
_THINKING = ("on", "off", "low", "medium", "high")


class ChatSession:
    def __init__(self, args: argparse.Namespace) -> None:
        self._args = args
        self._params = flags.sampling_params(args)
        self._system: str | None = args.system
        self._think: str | None = None
        self._history: list[Message] = []
        self._images: list[Path] = []
        self._llm = self._load(args.model)

    def close(self) -> None:
        self._llm.close()

    def ask_once(self, text: str) -> None:
        self._answer([user_message(text, [])])

    def ask(self, text: str) -> None:
        messages, self._images = [*self._history, user_message(text, self._images)], []
        try:
            self._history = [*messages, {"role": "assistant", "content": self._answer(messages)}]
        except InvalidInputError as error:
            # An image may have been moved since it was added.
            if not isinstance(error, ContextLengthError) and not error.field.startswith("image"):
                raise
            report(f"{FLAGS.options_in(str(error))}; /clear starts over")
        else:
            print(flush=True)

    def obey(self, command: str, rest: str) -> bool:
        """Carries out a command, and returns whether the chat goes on."""
        try:
            match command:
                case "bye" | "exit" | "quit":
                    return False
                case "clear":
                    self._history, self._images = [], []
                case "help" | "?":
                    for name, meaning in _COMMANDS.items():
                        report(f"/{name} {meaning}")
                case "image":
                    self._add_image(rest)
                case "model":
                    self._change_model(rest)
                case "set":
                    self._set(*(rest.removeprefix("parameter ").strip().split(None, 1) or [""]))
                case _:
                    close = difflib.get_close_matches(command, _COMMANDS, n=1)
                    report(f"/{command} is not a command; " + (f"did you mean /{close[0]}?" if close else "see /help"))
        except TokenmillError as error:
            report(FLAGS.options_in(str(error)))
        return True

    def _load(self, model: str) -> LLM:
        self._args.model = model
        llm = flags.load_model(self._args)
        try:  # only prepared, never run: a model that cannot chat says so before anything is typed
            llm.stream(self._with_system([user_message("", [])]), self._params).close()
        except TokenmillError:
            llm.close()
            raise
        return llm

    def _with_system(self, messages: list[Message]) -> list[Message]:
        return messages if self._system is None else [{"role": "system", "content": self._system}, *messages]

    def _answer(self, messages: list[Message]) -> str:
        """Prints the answer, and returns its text."""
        messages = self._with_system(messages)
        variables = {"enable_thinking": True, "thinking": True} if self._think == "on" else None
        effort = {"on": None, "off": "none"}.get(self._think or "on", self._think)
        with renaming(image_error_labels(messages)):
            deltas = self._llm.stream(
                messages, self._params, lora=self._args.lora, chat_template_kwargs=variables, reasoning_effort=effort
            )
        pieces, times, num_tokens, finish_reason = [], [], 0, None
        try:
            with closing(deltas), closing(open_display()) as display:
                for delta in deltas:
                    pieces.append(delta.text)
                    num_tokens += len(delta.token_ids)
                    times.append((time.perf_counter(), num_tokens))
                    finish_reason = delta.finish_reason
                    display.show(delta)
        except KeyboardInterrupt:
            if not sys.stdin.isatty() or self._args.words:
                raise
        if sys.stderr.isatty() and len(times) > 1:  # from the first token on, so without the prompt's time
            (first_time, first_count), (last_time, _) = times[0], times[-1]
            rate = (num_tokens - first_count) / (last_time - first_time)
            print(f"\x1b[2m{num_tokens} tokens, {rate:.1f} tokens/s\x1b[0m", file=sys.stderr, flush=True)
        if finish_reason == "length":
            limit = self._params.max_tokens or self._llm._model.sampling_defaults.get("max_tokens")
            cause = "raise --max-tokens" if num_tokens == limit else "the context is full, and /clear starts over"
            report(f"the answer was cut after {num_tokens} tokens; {cause}")
        return "".join(pieces)

    def _add_image(self, typed: str) -> None:
        """Adds an image to the next message, or reports why it cannot be used before the user types a question."""
        if not typed:
            raise InvalidInputError("/image", "needs a path")
        path = user_path(typed.strip("'\""))  # a terminal puts quotes around a file that is dropped on it
        messages = [user_message("", [path])]
        with renaming(image_error_labels(messages)):
            self._llm.stream(messages, self._params).close()
        report(f"{path.name} goes with your next message")
        self._images.append(path)

    def _change_model(self, name: str) -> None:
        options, earlier = flags.options(self._args), self._args.model
        if not name:
            report(f"this is {earlier}; the local models are {', '.join(read_catalog(options)) or 'none'}")
            return
        require_task(read_card(locate(name, options, check_runnable), options).task, "generate")
        self._llm.close()  # first, since both may not fit
        try:
            self._llm, self._images = self._load(name), []
        except (CommandError, TokenmillError) as error:
            report(FLAGS.explain(error))
            self._llm = self._load(earlier)

    def _set(self, name: str, text: str = "") -> None:
        name = name.lower().replace("-", "_")
        name = OLLAMA_OPTIONS.get(name, name)
        if not name:
            shown = [setting for setting in _SETTINGS if self._params.dry_multiplier or not setting.startswith("dry_")]
            values = {setting: getattr(self._params, setting) for setting in shown}
            values = self._llm._model.sampling_defaults | {
                setting: value for setting, value in values.items() if value is not None
            }
            values |= {"system": self._system, "think": self._think}
            report(", ".join(f"{setting} {value!r}" for setting, value in values.items() if value is not None))
        elif name == "system":
            self._system = text.strip('"') or None
        elif name in ("think", "nothink"):
            level = "off" if name == "nothink" else text.lower() or "on"
            if level not in _THINKING:
                raise InvalidInputError("think", f"must be one of {', '.join(_THINKING)}")
            self._think = level
        elif name in _SETTINGS:
            value: object = text or None  # None leaves the setting to the model
            with suppress(ValueError, RecursionError):
                value = json.loads(text)
            changes = {name: sys.maxsize if name == "max_tokens" and value in (0, -1) else value}
            self._params = replace(self._params, **changes)  # type: ignore[arg-type]  # it checks them
        else:
            raise InvalidInputError(name, "is not a setting", f"use system, think, {', '.join(_SETTINGS)}")
