"""Text to token ids, and each token id to its bytes."""

import re

import tokenizers

from tokenmill.checkpoint.checkpoint import Checkpoint
from tokenmill.checkpoint.config import Config
from tokenmill.errors import ModelLoadError
from tokenmill.text.plain_data import well_formed

# Byte-level vocabularies write a printable byte as itself, and the others as U+0100 onwards.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_UNPRINTABLE = sorted(set(range(256)) - set(_PRINTABLE))
_BYTE_OF = {chr(byte): byte for byte in _PRINTABLE} | {chr(256 + i): b for i, b in enumerate(_UNPRINTABLE)}
_BYTE_TOKEN = re.compile("<0x([0-9A-Fa-f]{2})>")
_MOST_EXTRA_TOKENS = 512


class Tokenizer:
    def __init__(self, checkpoint: Checkpoint) -> None:
        try:
            self.backend = tokenizers.Tokenizer.from_str(checkpoint.tokenizer_json)
        except Exception as error:  # the library raises nothing narrower
            raise ModelLoadError(
                f"{checkpoint.name}: tokenizer.json cannot be read ({error}); download it again"
            ) from None
        # Files saved after training often carry these, and they would change a prompt without a word.
        self.backend.no_truncation()
        self.backend.no_padding()
        self._decoder = self.backend.decoder
        decoder_json = self._decoder.__getstate__() if self._decoder else b""
        self.is_byte_level = b'"ByteLevel"' in decoder_json
        self._has_byte_tokens = b'"ByteFallback"' in decoder_json
        self._added = self.backend.get_added_tokens_decoder()
        self._bytes: dict[int, bytes] = {}
        self.special_ids = frozenset(token for token, added in self._added.items() if added.special)
        self.named_tokens = _named_tokens(checkpoint.tokenizer_config)

    def encode(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        # The batch call is the one that releases the GIL.
        [encoding] = self.backend.encode_batch_fast([well_formed(text)], add_special_tokens=add_special_tokens)
        ids: list[int] = encoding.ids
        # A prompt that spells out its own BOS does not get a second.
        doubled = len(ids) > 1 and ids[0] == ids[1] and encoding.special_tokens_mask[0]
        return ids[1:] if doubled else ids

    def decode(self, ids: list[int]) -> str:
        """The text that the ids make from its start, special tokens included."""
        return str(self.backend.decode_batch([ids], skip_special_tokens=False)[0])

    def difference_from(self, other: "Tokenizer") -> str | None:
        """Models of one family may differ in a few added tokens at the end, and in nothing else."""
        own, theirs = ({i: piece for piece, i in each.backend.get_vocab().items()} for each in (self, other))
        if abs(len(own) - len(theirs)) > _MOST_EXTRA_TOKENS:
            return f"it has {len(theirs)} tokens and not {len(own)}"
        token = min((i for i, piece in own.items() if theirs.get(i, piece) != piece), default=None)
        return None if token is None else f"token {token} is {theirs[token]!r} and not {own[token]!r}"

    def special_ids_in(self, text: str) -> frozenset[int]:
        return frozenset(token for token in self.special_ids if self._added[token].content in text)

    def has_token(self, text: str) -> bool:
        return self.backend.token_to_id(text) is not None

    def id_of(self, name: str) -> int | None:
        """The id of a token that the tokenizer's config names, such as "eos_token"."""
        return self.backend.token_to_id(self.named_tokens[name]) if name in self.named_tokens else None

    def token_bytes(self, token: int) -> bytes:
        """What the token adds in the middle of a text. That may be part of a character."""
        if token not in self._bytes:
            self._bytes[token] = self._spell(token)
        return self._bytes[token]

    def is_byte_token(self, token: int) -> bool:
        """Says whether this is one of SentencePiece's fallback tokens, such as <0x0A>."""
        return self._has_byte_tokens and bool(_BYTE_TOKEN.fullmatch(self.backend.id_to_token(token) or ""))

    def _spell(self, token: int) -> bytes:
        piece: str = self.backend.id_to_token(token) or ""  # a model's vocabulary may be padded
        if not self._decoder:
            return piece.encode()
        if self.is_byte_level:
            return bytes(map(_BYTE_OF.__getitem__, piece)) if _BYTE_OF.keys() >= set(piece) else piece.encode()
        if self._has_byte_tokens and (match := _BYTE_TOKEN.fullmatch(piece)):
            return bytes.fromhex(match[1])
        # After another piece, since decoders strip the space that starts a text.
        return str(self._decoder.decode(["a", piece])[1:]).encode()


def _named_tokens(config: Config) -> dict[str, str]:
    """Every key that ends in _token, and the model's own tokens where they come with names."""
    tokens = {key: value for key, value in config.values.items() if key.endswith("_token")}
    for group in ("model_specific_special_tokens", "extra_special_tokens"):
        if isinstance(named := config.get(group), dict):
            tokens |= named
    spelled = {key: value.get("content") if isinstance(value, dict) else value for key, value in tokens.items()}
    return {key: text for key, text in spelled.items() if isinstance(text, str)}
