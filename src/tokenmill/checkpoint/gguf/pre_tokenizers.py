"""Lists the pre-tokenizers that split text into words for BPE. GGUF stores only a name, in `tokenizer.ggml.pre`."""

from typing import NamedTuple


class PreTokenizer(NamedTuple):
    patterns: tuple[str, ...]  # each cuts the pieces that those before it have left
    ignore_merges: bool = False  # a word that is in the vocabulary skips the merges
    adds_bos: bool = False
    endings: tuple[str, ...] = ()  # tokens that end a turn in this vocabulary alone
    is_byte_level: bool = True  # if false, tokens are spelled as SentencePiece's are, with a mark for a space


_SPACES = r"\s+(?!\S)|\s+"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_CONTRACTION = r"'s|'t|'re|'ve|'m|'ll|'d"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_GPT2 = rf"{_CONTRACTION}| ?\p{{L}}+| ?\p{{N}}+| ?[^\s\p{{L}}\p{{N}}]+|{_SPACES}"


def _pattern(words: str, digits: int | None, after_marks: str = r"[\r\n]*", letters: str = r"\p{L}") -> str:
    """Builds a pre-tokenizer's regex. `digits` is the most digits that one word may have, and None sets no limit."""
    number = rf"\p{{N}}{{1,{digits or ''}}}"
    return rf"{words}|{number}| ?[^\s{letters}\p{{N}}]+{after_marks}|\s*[\r\n]+|{_SPACES}"


def _plain(digits: int | None, letters: str = r"\p{L}") -> str:
    return _pattern(rf"(?i:{_CONTRACTION})|{_LEAD}[{letters}]+", digits, letters=letters)


def _cased_words(ending: str = "", upper: str = _UPPER, lower: str = _LOWER) -> str:
    return f"{_LEAD}{upper}*{lower}+{ending}|{_LEAD}{upper}+{lower}*{ending}"


def _cased(digits: int | None, ending: str = "") -> str:
    return _pattern(_cased_words(ending), digits, r"[\r\n/]*")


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
_CHINESE_JAPANESE = "[\u4e00-\u9fa5\u3040-\u30ff]+"
_DEEPSEEK_WORDS = r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+"
_SYMBOLS = rf" ?[\p{{P}}\p{{S}}]+[\r\n]*|\s*[\r\n]+|{_SPACES}"
_DEEPSEEK_V3 = (r"\p{N}{1,3}", _CHINESE_JAPANESE, f"{_DEEPSEEK_WORDS}|{_SYMBOLS}")
_SPARK = (r"\p{N}{1,3}", _CHINESE_JAPANESE, rf"{_DEEPSEEK_WORDS}| ?[\p{{P}}\p{{S}}]+|[\r\n]|{_SPACES}", r"\p{N}")

_ANY_CONTRACTION = f"(?i:{_CONTRACTION})"
_GPT4O = _cased(3, f"{_ANY_CONTRACTION}?")
_LINES = r"[^\n]+|\n+"
# Cuts a word that is a whole number into groups of three from its end. Only its start looks ahead, to save time.
_THOUSANDS = r"\A\p{N}{1,2}(?=(?:\p{N}{3})*+\z)|\p{N}{3}"
_BLOOM = " ?[^(\\s|.,!?\u2026\u3002\uff0c\u3001\u0964\u06d4\u060c)]+"
_DEFAULT = (r"[\p{P}$+<=>^~|]+", _GPT2, r"\p{N}+", "[0-9]{3}")
_FALCON = (r"[\p{P}$+<=>^~|`]+", _GPT2, "[0-9]{3}")
_CHAMELEON = ("<sentinel:[0-9]+>", "IMGIMG[A-I]{1,4}Z", r"[\t\n]| {4}| {2}", r"\p{N}", r"[\p{P}!-/:-@\[-`{-~]", _GPT2)
_FLINT = (r"\p{N}{1,3}", _CHINESE_JAPANESE, f"{_cased_words(_ANY_CONTRACTION + '?')}|{_SYMBOLS}")
_YOUTU_SCRIPTS = (
    "[\uac00-\ud7a3\u3131-\u318e]+|[\uff01\u2026\u201c\u201d\u2018\u2019\u2014\uff1a\uff1b\uff0c\u3001-\u303f\ufe30-\ufe4f]+"
    f"|[\u3105-\u312f]+|{_CHINESE_JAPANESE}"
)
_AFMOE_SCRIPTS = (
    "[\u4e00-\u9fff\u3400-\u4dbf\uf900-\ufaff\u3040-\u30ff\uff65-\uff9f\u2f00-\u2fdf\u0e40-\u0eff\u1780-\u17ff"
    "\u1000-\u109f\uaa60-\uaa7f\ua9e0-\ua9ff\uac00-\ud7af\u1100-\u11ff]+"
)
_JAIS_SPACES = "".join(rf"\s{{{2**power}}}(?!\S)|" for power in range(9, 1, -1)) + r"\s{1,2}(?!\S)|\s"
_KIMI = _pattern(rf"\p{{Han}}+|{_LEAD}[\p{{L}}&&[^\p{{Han}}]]+{_ANY_CONTRACTION}?", 3)
# Kimi's own tokenizer also cuts a word where its case changes, which llama.cpp does not.
_KIMI_WORDS = _cased_words(f"{_ANY_CONTRACTION}?", *(rf"[{letters}&&[^\p{{Han}}]]" for letters in (_UPPER, _LOWER)))
KIMI_PATTERN = _pattern(rf"\p{{Han}}+|{_KIMI_WORDS}", 3)
_SEED = _pattern(rf"{_ANY_CONTRACTION}|{_LEAD}\p{{L}}+", 1, after_marks="")
_EXAONE_WORDS = rf"{_ANY_CONTRACTION}|{_LEAD}\p{{L}}[\p{{L}}\p{{M}}]*(?: \p{{L}}[\p{{L}}\p{{M}}]*)*"
_K2_HORIZON = _pattern(f"{_ANY_CONTRACTION}|{_LEAD}[\\p{{L}}\\p{{M}}\u200c\u200d]+", 3)
_GLM_ENDINGS = ("<|user|>", "<|observation|>")

_NAMES = {
    "default": PreTokenizer(_DEFAULT),
    "gpt-2 phi-2 granite-docling gigachat a.x-4.0 mellum exaone4 jais trillion mpt olmo": PreTokenizer((_GPT2,)),
    "jina-es jina-de jina-v1-en jina-v2-es jina-v2-de jina-v2-code modern-bert roberta-bpe": PreTokenizer((_GPT2,)),
    "smollm starcoder refact command-r codeshell exaone minerva-7b mellum2": PreTokenizer((r"\p{N}", _GPT2)),
    "falcon": PreTokenizer(_FALCON),
    "chameleon": PreTokenizer(_CHAMELEON, adds_bos=True),
    "bloom poro-chat gpt3-finnish": PreTokenizer((_BLOOM,)),
    "viking": PreTokenizer((_BLOOM, r"\p{N}")),
    "llama-bpe llama3 llama-v3 falcon3 falcon-h1 midm-2.0 lfm2 jina-v5-nano": PreTokenizer(
        (_plain(3),), ignore_merges=True, adds_bos=True
    ),
    "smaug-bpe dbrx": PreTokenizer((_plain(3),)),
    "glm4 glm5": PreTokenizer((_plain(3),), ignore_merges=True, endings=_GLM_ENDINGS),
    "chatglm-bpe": PreTokenizer((_plain(3),), endings=_GLM_ENDINGS),
    "jais-2": PreTokenizer((_plain(3).removesuffix(_SPACES) + _JAIS_SPACES,)),
    "k2-horizon": PreTokenizer((_K2_HORIZON,)),
    "kimi-k2": PreTokenizer((_KIMI,)),
    "minicpm5": PreTokenizer((r"\p{N}{1,3}", _plain(None)), ignore_merges=True),
    "qwen35": PreTokenizer((_plain(1, r"\p{L}\p{M}"),)),
    "qwen2 deepseek-r1-qwen kormo f2llmv2 domyn-edge megrez stablelm2 hunyuan": PreTokenizer((_plain(1),)),
    "solar-open grok-2 bailingmoe bailingmoe2 llada-moe": PreTokenizer((_plain(1),)),
    "laguna": PreTokenizer((_LINES, _plain(1))),
    "seed-coder": PreTokenizer((_SEED,)),
    "ufakzeka": PreTokenizer((_pattern(rf"{_LEAD}\p{{L}}+", 1),)),
    "exaone-moe": PreTokenizer((_pattern(_EXAONE_WORDS, 1, after_marks=r"[\r\n/]?"),)),
    "tekken pixtral": PreTokenizer((_cased(1),), ignore_merges=True, adds_bos=True),
    "tekken-num3": PreTokenizer((_cased(None), _THOUSANDS), ignore_merges=True, adds_bos=True),
    "inkling2 granite-embed-multi-97m": PreTokenizer((_GPT4O,), ignore_merges=True),
    "gpt-4o llama4 kanana2 talkie minimax-m2": PreTokenizer((_GPT4O,)),
    "tiny_aya cohere2moe": PreTokenizer((r"\p{N}+", _THOUSANDS, _GPT4O)),
    "youtu": PreTokenizer((_YOUTU_SCRIPTS, _cased(1, f"{_ANY_CONTRACTION}?")), ignore_merges=True),
    "flint": PreTokenizer(_FLINT, endings=_GLM_ENDINGS),
    "deepseek-llm": PreTokenizer(_DEEPSEEK_LLM),
    "deepseek-coder": PreTokenizer(_DEEPSEEK_CODER),
    "deepseek-v3 hunyuan-dense hy_v4 joyai-llm": PreTokenizer(_DEEPSEEK_V3),
    "spark2_5": PreTokenizer(_SPARK),
    "afmoe": PreTokenizer((r"\p{N}+", _THOUSANDS, _AFMOE_SCRIPTS, f"{_DEEPSEEK_WORDS}|{_SYMBOLS}")),
    "superbpe": PreTokenizer((r"\p{N}+", _THOUSANDS)),
    "zonos3": PreTokenizer((r"\p{N}{1,3}| ?[^\s\p{L}\p{N}]{2,}[\r\n/]*| +(?!\S)",)),
    "gemma4 granite-embed-multi-311m": PreTokenizer((_LINES,), adds_bos=True, is_byte_level=False),
    "sarvam-moe domyn-small": PreTokenizer((_LINES,), is_byte_level=False),
}
PRE_TOKENIZERS = {name: pre_tokenizer for names, pre_tokenizer in _NAMES.items() for name in names.split()}
