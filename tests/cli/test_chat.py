import os
import pty
import re
import select
import subprocess
from contextlib import ExitStack, closing
from functools import partial
from types import SimpleNamespace

import pytest

from tests.support.checkpoints import SMOL, edit_json
from tests.support.commands import COMMAND, tokenmill
from tokenmill import SamplingParams
from tokenmill.cli import chat_display


def test_it_remembers_the_conversation_until_cleared(smol):
    def answer(*turns):
        roles = ["system", "user", "assistant", "user"]
        messages = [{"role": r, "content": t} for r, t in zip(roles, ["Be brief.", *turns], strict=False)]
        return smol.chat(messages, SamplingParams(temperature=0, max_tokens=12))[0].outputs[0].text

    typed = "\ufeffI have a red boat.\r\n\nWhat do I have?\n/clear\nWhat do I have?\n/exit\nNever read\n"
    done = tokenmill("chat", SMOL, "--system", "Be brief.", "--temperature", 0, "--max-tokens", 12, stdin=typed)
    first = answer("I have a red boat.")
    answers = [first, answer("I have a red boat.", first, "What do I have?"), answer("What do I have?")]
    assert answers[1] != answers[2]
    assert (done.returncode, done.stdout) == (0, "".join(f"{text}\n\n" for text in answers))


def test_a_turn_past_the_context_is_refused_and_the_chat_goes_on(tiny):
    done = tokenmill("chat", tiny, "--max-model-len", 64, "--max-tokens", 2, stdin="word " * 99 + "\nHi\n")
    assert done.returncode == 0
    assert "/clear starts over" in done.stderr
    assert done.stdout.strip()


@pytest.mark.parametrize(("most", "cause"), [(2, "after 2 tokens; raise --max-tokens"), (99, "the context is full")])
def test_a_cut_answer_says_which_limit_it_met(tiny, most, cause):
    done = tokenmill("chat", tiny, "--max-model-len", 64, "--max-tokens", most, "--ignore-eos", stdin="Hi\n")
    assert cause in done.stderr


def test_a_model_without_a_template_says_so_at_once(folder):
    edit_json(folder / "tokenizer_config.json", chat_template=None)
    done = tokenmill("chat", folder)
    assert done.returncode == 1
    assert "need a chat template" in done.stderr


def test_a_question_and_what_is_piped_in_are_one_turn(smol):
    done = tokenmill(
        "chat", "smollm2-135m-instruct", "Summarise this", "--temperature", 0, "--max-tokens", 9, stdin="/bye\nb\n"
    )
    [expected] = smol.chat(
        [{"role": "user", "content": "Summarise this\n\n/bye\nb"}], SamplingParams(temperature=0, max_tokens=9)
    )
    assert (done.returncode, done.stdout) == (0, expected.outputs[0].text + "\n")
    assert done.stderr.count("int8, a CPU generates about twice as fast") == 1


def test_commands_change_the_chat_and_never_reach_the_model(smol, tiny):
    typed = [
        "/clera",
        "/set_temp 0",
        "/set temperature hot",
        "/set colour 1",
        "/set xtc-probability 0.5",
        "/model none/such:int8",
        "/set parameter num_predict 5",
    ]
    typed += ["/set temperature 0", "/set system Be brief.", f"/model {SMOL}", "//bye", "/set", "/BYE", "Never read"]
    done = tokenmill("chat", tiny, stdin="\n".join(typed), env={"HF_HUB_OFFLINE": "1"})
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "/bye"}]
    assert done.stdout == smol.chat(messages, SamplingParams(temperature=0, max_tokens=5))[0].outputs[0].text + "\n\n"
    for words in (
        "did you mean /clear?",
        "temperature must be",
        "colour is not a setting",
        "none/such",
        "max_tokens 5",
        "xtc_probability 0.5",
    ):
        assert words in done.stderr


def test_in_a_terminal_it_shows_the_speed_and_remembers_what_was_typed(tiny, tmp_path):
    def session(*steps):
        """Each step waits for a pattern on the screen, and then presses keys."""
        ours, theirs = pty.openpty()
        env = os.environ | {"TOKENMILL_CACHE": str(tmp_path), "PROMPT_TOOLKIT_NO_CPR": "1", "TERM": "xterm"}
        streams = dict.fromkeys(("stdin", "stdout", "stderr"), theirs)
        with ExitStack() as stack:
            process = stack.enter_context(
                subprocess.Popen([*COMMAND, "chat", tiny, "--max-tokens", "9"], env=env, **streams)
            )
            for undo in (partial(os.close, ours), partial(os.close, theirs), process.kill):
                stack.callback(undo)
            for pattern, keys in steps:
                seen = b""
                while not re.search(pattern, seen, re.DOTALL):
                    assert select.select([ours], [], [], 60)[0], seen
                    seen += os.read(ours, 4096)
                os.write(ours, keys)
            assert process.wait(60) == 0

    prompt = rb"\[\?2004h.*>"  # the line editor turns on bracketed paste
    session((prompt, b"A private question\r"), (rb"9 tokens, [\d.]+ tokens/s.*" + prompt, b"\x04"))
    assert (tmp_path / "chat/history").stat().st_mode & 0o077 == 0
    session((prompt, b"\x1b[A"), (b"private", b"\x15\x04"))


@pytest.mark.parametrize("size", [1, 7, 1000])
def test_markdown_is_rendered_and_loses_nothing(capsys, monkeypatch, size):
    monkeypatch.setattr(chat_display, "_REDRAW_SECONDS", 0)
    kept = ["2*x + 3*y", r"C:\Users\me\.config", r"\( \pi r^2 \)", "<b>tag</b> &amp;", "__init__", "[red]"]
    text = "# Title\n\n**bold** " + "\n".join(kept) + "\n\n1. one\n\n2. two\n\n```py\nif x:\n\n    y()\n```\nEnd\x1b[2J"
    with closing(chat_display.MarkdownDisplay()) as display:
        for start in range(0, len(text), size):
            display.show(SimpleNamespace(reasoning="", text=text[start : start + size]))
    shown = capsys.readouterr().out
    assert [shown.count(text) for text in [*kept, "Title", "bold", "2 two", "     y()", "End"]] == [1] * 11
    assert not {"#", "`", "\x1b"} & set(shown)
    assert "**" not in shown
