"""Removes the space before punctuation and contractions, as transformers' `clean_up_tokenization_spaces` does."""

_CLOSED_UP = (" .", " ?", " !", " ,", " ' ", " n't", " 'm", " 's", " 've", " 're")  # in the order of applying them
_INNER_CHARACTERS = "".join({character for text in _CLOSED_UP for character in text[:-1]})


def clean_up_spaces(text: str) -> str:
    for spaced in _CLOSED_UP:
        text = text.replace(spaced, spaced.strip())
    return text


def settled_length(text: str) -> int:
    """Returns how much of the text's start is cleaned up in the same way, whatever follows."""
    first_space = text.find(" ", len(text.rstrip(_INNER_CHARACTERS)))
    return len(text) if first_space < 0 else first_space
