"""How each byte-level vocabulary cuts text into words. GGUF stores only a name for it, `tokenizer.ggml.pre`."""

from typing import NamedTuple


class Splitting(NamedTuple):
    patterns: tuple[str, ...]  # each cuts the pieces that those before it have left
    whole_words: bool = False  # a word that is in the vocabulary skips the merges
    adds_bos: bool = False
    composes: bool = False  # text is put in Unicode's NFC first
    endings: tuple[str, ...] = ()  # tokens that end a turn in this vocabulary alone


_SPACES = r"\s+(?!\S)|\s+"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_CONTRACTION = r"'s|'t|'re|'ve|'m|'ll|'d"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_GPT2 = rf"{_CONTRACTION}| ?\p{{L}}+| ?\p{{N}}+| ?[^\s\p{{L}}\p{{N}}]+|{_SPACES}"


def _pattern(words: str, digits: int, after_marks: str = r"\r\n", letters: str = r"\p{L}") -> str:
    return rf"{words}|\p{{N}}{{1,{digits}}}| ?[^\s{letters}\p{{N}}]+[{after_marks}]*|\s*[\r\n]+|{_SPACES}"


def _plain(digits: int, letters: str = r"\p{L}") -> str:
    return _pattern(rf"(?i:{_CONTRACTION})|{_LEAD}[{letters}]+", digits, letters=letters)


def _cased(digits: int, ending: str = "") -> str:
    return _pattern(f"{_LEAD}{_UPPER}*{_LOWER}+{ending}|{_LEAD}{_UPPER}+{_LOWER}*{ending}", digits, r"\r\n/")


# DeepSeek's first tokenizers leave these out of the letters that have a case: small Armenian, most of Georgian,
# mathematical alphabets, and late additions to Unicode.
_RARE_LETTERS = "\u0560-\u0588\u10c7-\u10ff\u1c80-\u1c8a\u2d00-\u2d2d\ua790-\ua7fa\uab30-\uab68"
_RARE_LETTERS += "\U00010570-\U000105bc\U00010d50-\U00010d85\U00016e40-\U0001dfff"
_EAST_ASIAN = "[\u0800-\u9fa5\uac00-\ud7ff]+"
_DEEPSEEK_LLM = (
    r"[\r\n]",
    rf"\s?[\p{{Lu}}\p{{Ll}}\p{{Lt}}&&[^{_RARE_LETTERS}]]+",
    "\\s?[!-/:-~\uff01-\uff0f\uff1a-\uff5e\u2018-\u201f\u3000-\u3002]+",
    r"\s+$",
    _EAST_ASIAN,
    r"\p{N}",
)
_DEEPSEEK_CODER = (r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _EAST_ASIAN, r"\p{N}")
_DEEPSEEK_V3 = (
    r"\p{N}{1,3}",
    "[\u4e00-\u9fa5\u3040-\u30ff]+",
    r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|\s*[\r\n]+|" + _SPACES,
)
_GLM = Splitting((_plain(3),), whole_words=True, endings=("<|user|>", "<|observation|>"))

SPLITTINGS = {
    **dict.fromkeys(("gpt-2", "phi-2", "granite-docling"), Splitting((_GPT2,))),
    **dict.fromkeys(("mpt", "olmo"), Splitting((_GPT2,), composes=True)),
    **dict.fromkeys(("smollm", "starcoder", "refact", "command-r"), Splitting((r"\p{N}", _GPT2))),
    **dict.fromkeys(
        ("llama-bpe", "llama3", "llama-v3", "falcon3"), Splitting((_plain(3),), whole_words=True, adds_bos=True)
    ),
    **dict.fromkeys(("smaug-bpe", "dbrx"), Splitting((_plain(3),))),
    **dict.fromkeys(("qwen2", "deepseek-r1-qwen"), Splitting((_plain(1),), composes=True)),
    "qwen35": Splitting((_plain(1, r"\p{L}\p{M}"),), composes=True),
    **dict.fromkeys(("tekken", "pixtral"), Splitting((_cased(1),), whole_words=True, adds_bos=True)),
    "gpt-4o": Splitting((_cased(3, f"(?i:{_CONTRACTION})?"),), whole_words=True),
    **dict.fromkeys(("glm4", "chatglm-bpe"), _GLM),
    "deepseek-llm": Splitting(_DEEPSEEK_LLM),
    "deepseek-coder": Splitting(_DEEPSEEK_CODER),
    "deepseek-v3": Splitting(_DEEPSEEK_V3),
}
