"""Encodes text to token ids, and decodes ids to text or bytes."""

import re
from functools import cached_property
from itertools import islice

import tokenizers

from tokenmill.checkpoint.checkpoint import Checkpoint
from tokenmill.checkpoint.tokenizer.added_tokens import named_tokens
from tokenmill.checkpoint.tokenizer.byte_level import CHARACTER_OF
from tokenmill.checkpoint.tokenizer.settings import build_tokenizer
from tokenmill.errors import ContextLengthError, ModelLoadError
from tokenmill.request_memory import BYTES_PER_TOKEN_ID, REQUEST_MEMORY, check_cancelled, hold
from tokenmill.text.plain_data import well_formed
from tokenmill.text.space_cleanup import clean_up_spaces

_BYTE_OF = {character: byte for byte, character in CHARACTER_OF.items()}
_BYTE_TOKEN = re.compile("<0x([0-9A-Fa-f]{2})>")
_MAX_EXTRA_TOKENS = 512
_PEAK_BYTES_PER_BYTE = 400  # what the library takes to encode a text, at worst
_PIECE_LENGTH = 2**16  # a longer text is encoded in pieces of about this many characters
_WORD_END = re.compile(r"\W\w{1,32}(?=\W)")
_CONTEXT_LENGTH = 256  # characters on each side of a cut, far more than a token has
_CUTS_TRIED = 8
_TOKENS_AT_A_CUT = 1024  # far more than cutting a word in two can add


class Tokenizer:
    """Wraps a model's tokenizer from the `tokenizers` library, which is `backend`."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        settings = checkpoint.tokenizer_settings
        try:
            self.backend = build_tokenizer(checkpoint.tokenizer_json, settings)
        except Exception as error:  # the library raises nothing narrower
            message = f"{checkpoint.name}: {settings.source} cannot be read ({error}); mend or replace it"
            raise ModelLoadError(message) from None
        self._decoder = self.backend.decoder
        decoder_json = self._decoder.__getstate__() if self._decoder else b""
        self._is_byte_level = b'"ByteLevel"' in decoder_json
        self._has_literal_added_tokens = self._is_byte_level and settings.decodes_as_llama_cpp
        self._has_byte_tokens = b'"ByteFallback"' in decoder_json
        self._added = self.backend.get_added_tokens_decoder()
        self._bytes: dict[int, bytes] = {}
        self.special_ids = frozenset(token for token, added in self._added.items() if added.special)
        self.named_tokens = {name: token.content for name, token in named_tokens(checkpoint.tokenizer_config).items()}
        # Whether a text is simply its tokens' bytes, joined, wherever each of them stands.
        self.joins_bytes = self._is_byte_level or settings.decodes_as_llama_cpp
        is_bpe = isinstance(self.backend.model, tokenizers.models.BPE)
        self.cleans_up_spaces = settings.clean_up_spaces and (settings.clean_up_spaces_for_bpe or not is_bpe)

    @cached_property
    def skipped_ids(self) -> frozenset[int]:
        """Returns the ids that the library's `skip_special_tokens` drops, which are not always the special ones."""
        # Each is doubled, since a decoder may strip a lone space.
        return frozenset(token for token in self._added if not self.backend.decode([token, token]))

    def encode(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        # The batch call is the one that releases the GIL.
        [encoding] = self.backend.encode_batch_fast([well_formed(text)], add_special_tokens=add_special_tokens)
        ids: list[int] = encoding.ids
        # A prompt that spells out its own BOS does not get a second.
        doubled = len(ids) > 1 and ids[0] == ids[1] and encoding.special_tokens_mask[0]
        return ids[1:] if doubled else ids

    def encode_prompt(self, field: str, text: str, limit: int, *, add_special_tokens: bool = True) -> list[int]:
        """Encodes a request's text as `encode` does, within the requests' memory. Refuses one far over `limit`."""
        if len(text) <= _PIECE_LENGTH:
            ids = self._encode_borrowing(field, text, add_special_tokens=add_special_tokens)
            hold(field, BYTES_PER_TOKEN_ID * len(ids))
            return ids
        ids = []
        start = 0
        while start < len(text):
            refuse_if_far_over(field, len(ids), limit)
            end = self._next_cut(text, start + _PIECE_LENGTH)
            # A piece is encoded after the text before it, since a tokenizer may treat the start of a text specially.
            lead = text[max(start - _CONTEXT_LENGTH, 0) : start]
            lead_ids = self.encode(lead, add_special_tokens=False)
            piece_ids = self._encode_piece(field, lead + text[start:end], len(ids), limit)
            hold(field, BYTES_PER_TOKEN_ID * len(piece_ids))
            if piece_ids[: len(lead_ids)] != lead_ids:  # text far from the cut has changed the tokens at it
                ids = self._encode_piece(field, text, 0, limit)
                break
            ids += piece_ids[len(lead_ids) :]
            start = end
        return self.with_special_tokens(ids) if add_special_tokens else ids

    def _next_cut(self, text: str, start: int) -> int:
        """Returns the end of a word that no token crosses, from `start` on, or else the end of the text."""
        for window in range(start, len(text), _PIECE_LENGTH):
            check_cancelled()
            for word in islice(_WORD_END.finditer(text, window, window + _PIECE_LENGTH), _CUTS_TRIED):
                cut = word.end()
                before, after = text[cut - _CONTEXT_LENGTH : cut], text[cut : cut + _CONTEXT_LENGTH]
                ids = self.encode(before, add_special_tokens=False)
                if ids and self.encode(before + after, add_special_tokens=False)[: len(ids)] == ids:
                    return cut
        return len(text)

    def _encode_piece(self, field: str, text: str, num_before: int, limit: int) -> list[int]:
        """Encodes a piece whole. One that is long, for lack of a cut, is first counted roughly in short parts."""
        if len(text) > 2 * _PIECE_LENGTH:
            count = num_before
            for start in range(0, len(text), _PIECE_LENGTH):
                part = self._encode_borrowing(field, text[start : start + _PIECE_LENGTH], add_special_tokens=False)
                count += len(part) - _TOKENS_AT_A_CUT
                refuse_if_far_over(field, count, limit)
        return self._encode_borrowing(field, text, add_special_tokens=False)

    def _encode_borrowing(self, field: str, text: str, *, add_special_tokens: bool) -> list[int]:
        with REQUEST_MEMORY.borrow(field, _PEAK_BYTES_PER_BYTE * len(text.encode(errors="surrogatepass"))):
            return self.encode(text, add_special_tokens=add_special_tokens)

    def cut(self, text: str, count: int, *, keeps_end: bool) -> str:
        """Returns the part of a text that makes its first `count` tokens, or its last. It must have more than that."""
        [encoding] = self.backend.encode_batch([text := well_formed(text)], add_special_tokens=False)
        if keeps_end:
            return text[encoding.offsets[max(len(encoding) - count - 1, 0)][1] :]
        return text[: encoding.offsets[min(count, len(encoding) - 1)][0]]

    def with_special_tokens(self, ids: list[int]) -> list[int]:
        """Adds the special tokens that the tokenizer puts around a text, but no second BOS."""
        example = self.backend.encode("a")
        places = [place for place, sequence in enumerate(example.sequence_ids) if sequence is not None] or [0]
        before, after = example.ids[: places[0]], example.ids[places[-1] + 1 :]
        return [*(() if ids[: len(before)] == before else before), *ids, *after]

    def decode(self, ids: list[int]) -> str:
        """Decodes the ids as a whole text, special tokens included."""
        if self._has_literal_added_tokens:
            return b"".join(map(self.token_bytes, ids)).decode(errors="replace")
        text = str(self.backend.decode_batch([ids], skip_special_tokens=False)[0])
        return clean_up_spaces(text) if self.cleans_up_spaces else text

    def difference_from(self, other: "Tokenizer") -> str | None:
        """Says how the vocabularies differ, or returns None if only in a few added tokens at the end."""
        ours, theirs = ({i: piece for piece, i in each.backend.get_vocab().items()} for each in (self, other))
        if abs(len(ours) - len(theirs)) > _MAX_EXTRA_TOKENS:
            return f"it has {len(theirs)} tokens and not {len(ours)}"
        token = min((i for i, piece in ours.items() if theirs.get(i, piece) != piece), default=None)
        return None if token is None else f"token {token} is {theirs[token]!r} and not {ours[token]!r}"

    def special_ids_in(self, text: str) -> frozenset[int]:
        return frozenset(token for token in self.special_ids if self._added[token].content in text)

    def id_of(self, name: str) -> int | None:
        """Returns the id of a token that the tokenizer's config names, such as "eos_token"."""
        return self.backend.token_to_id(self.named_tokens[name]) if name in self.named_tokens else None

    def token_bytes(self, token: int) -> bytes:
        """Returns the bytes that the token adds in the middle of a text, which may be part of a character."""
        if token not in self._bytes:
            self._bytes[token] = self._spell(token)
        return self._bytes[token]

    def is_byte_token(self, token: int) -> bool:
        """Says whether this is one of SentencePiece's fallback tokens, such as <0x0A>."""
        return self._has_byte_tokens and bool(_BYTE_TOKEN.fullmatch(self.backend.id_to_token(token) or ""))

    def _spell(self, token: int) -> bytes:
        piece: str = self.backend.id_to_token(token) or ""  # a model's vocabulary may be padded
        if not piece or (self._has_literal_added_tokens and token in self._added):
            return piece.encode()
        if not self._decoder:  # the library then puts spaces between the tokens
            return f" {piece}".encode()
        if self._is_byte_level:
            return bytes(map(_BYTE_OF.__getitem__, piece)) if _BYTE_OF.keys() >= set(piece) else piece.encode()
        if self._has_byte_tokens and (match := _BYTE_TOKEN.fullmatch(piece)):
            return bytes.fromhex(match[1])
        # After another piece, since decoders strip the space that starts a text.
        return str(self._decoder.decode(["a", piece])[1:]).encode()


def refuse_if_far_over(field: str, count: int, limit: int) -> None:
    """Refuses a text whose start is far over the limit. One that is a little over goes on, to get an exact count."""
    if count > 1.5 * limit:
        cause = f"came to over {count} tokens, and the limit is {limit}"
        raise ContextLengthError(field, cause, "shorten it", num_tokens=count, limit=limit)
