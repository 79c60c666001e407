import pytest

from tests.support.checkpoints import SMOL, edit_json
from tests.support.commands import tokenmill
from tokenmill import SamplingParams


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
