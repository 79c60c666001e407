"""Writes logprobs in the three shapes that clients read."""

from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass

from tokenmill.engine.events import PositionLogprobs
from tokenmill.server.reply import Json
from tokenmill.text.tokenizer import Tokenizer


@dataclass(frozen=True)
class LogprobWriter:
    tokenizer: Tokenizer
    as_ids: bool

    def for_chat(self, rows: Iterable[PositionLogprobs], alternatives: int) -> Json:
        """Returns a chat choice's logprobs. Each row's first key is the token that was generated."""

        def entry(token: int, row: PositionLogprobs) -> Json:
            token_bytes = list(self.tokenizer.token_bytes(token))
            return {"token": self._name(token), "logprob": row[token].logprob, "bytes": token_bytes}

        def best(row: PositionLogprobs) -> list[Json]:
            return [entry(token, row) for token in sorted(row, key=lambda token: -row[token].logprob)[:alternatives]]

        content = [entry(next(iter(row)), row) | {"top_logprobs": best(row)} for row in rows]
        return {"content": content, "refusal": None}

    def for_completion(
        self, tokens: Sequence[int], rows: Sequence[PositionLogprobs | None], offsets: list[int]
    ) -> Json:
        return {
            "tokens": [self._name(token) for token in tokens],
            "token_logprobs": [row[token].logprob if row else None for token, row in zip(tokens, rows, strict=True)],
            "top_logprobs": [self._by_name(row) if row else None for row in rows],
            "text_offset": offsets,
        }

    def _by_name(self, row: PositionLogprobs) -> dict[str, float]:
        named: dict[str, float] = {}
        for token, entry in row.items():
            named.setdefault(self._name(token), entry.logprob)  # of two that read alike, the actual one is first
        return named

    def _name(self, token: int) -> str:
        if self.as_ids:
            return f"token_id:{token}"
        token_bytes = self.tokenizer.token_bytes(token)
        try:
            return token_bytes.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in token_bytes)


def by_token_id(rows: Iterable[PositionLogprobs | None]) -> list[Json | None]:
    """Returns logprobs in the shape of vLLM's `prompt_logprobs`."""
    return [{str(token): asdict(entry) for token, entry in row.items()} if row else None for row in rows]
