"""Lists the control tokens that llama.cpp knows by their text, since converters often give them the wrong type."""

from collections.abc import Container

_END_OF_TURN = (
    *("<|eot_id|>", "<|eom_id|>", "<|eot|>", "<|end_of_text|>", "<|endoftext|>", "<|im_end|>", "<|ifm|im_end|>"),
    *("<|end|>", "</s>", "<eos>", "<end_of_turn>", "<turn|>", "<|tool_response>", "<end_of_utterance>"),
    *("<|return|>", "<|call|>", "<|flush|>", "<|calls|>", "<｜end▁of▁sentence｜>"),
    *("<EOT>", "_<EOT>", "[EOT]", "[EOS]", "[e~["),
)
# Fill-in-the-middle tokens, by the key that may name each. The spellings count only where that key is absent.
FIM_MARKERS = {
    "fim_pre": (
        *("<|fim_prefix|>", "<fim-prefix>", "<fim_prefix>", "<|code_prefix|>", "<|prefix|>"),
        *("<PRE>", "▁<PRE>", "<｜fim▁begin｜>"),
    ),
    "fim_suf": (
        *("<|fim_suffix|>", "<fim-suffix>", "<fim_suffix>", "<|code_suffix|>", "<|suffix|>"),
        *("<SUF>", "▁<SUF>", "<｜fim▁hole｜>"),
    ),
    "fim_mid": (
        *("<|fim_middle|>", "<fim-middle>", "<fim_middle>", "<|code_middle|>", "<|middle|>"),
        *("<MID>", "▁<MID>", "<｜fim▁end｜>"),
    ),
}
FIM_ENDINGS = {
    "fim_pad": ("<|fim_pad|>", "<fim-pad>", "<fim_pad>", "<PAD>", "[PAD]"),
    "fim_rep": ("<|fim_repo|>", "<|repo_name|>", "<fim-repo>", "<REPO>", "<reponame>"),
    "fim_sep": ("<|file_sep|>",),
}
HARMONY_MARKERS = ("<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>")


def end_of_turn_tokens(vocabulary: Container[str]) -> list[str]:
    tokens = [token for token in _END_OF_TURN if token in vocabulary]
    return [token for token in tokens if token != "</s>" or not has_html_end_tag(vocabulary)]


def has_html_end_tag(vocabulary: Container[str]) -> bool:
    """Says whether </s> is ordinary text in this vocabulary, as it is in Gemma 4's."""
    return any(token in vocabulary for token in ("<|tool_response>", '<rfl:parameter name="'))


def has_messages_within_turns(vocabulary: Container[str]) -> bool:
    """Says whether <|end|> ends only one message of a turn, as it does in gpt-oss."""
    has_call = any(token in vocabulary for token in ("<|call|>", "<|calls|>"))
    return has_call and any(token in vocabulary for token in ("<|return|>", "<|flush|>"))
