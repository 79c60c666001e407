"""Turns texts into checked requests to pool, and their results into embeddings and scores."""

import logging
import reprlib
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar

import numpy as np

from tokenmill import validation
from tokenmill.api.inputs import Prepared
from tokenmill.checkpoint.checkpoint import Checkpoint
from tokenmill.checkpoint.tensors import Floats
from tokenmill.engine.events import ChoiceUpdate
from tokenmill.engine.protocol import Limits
from tokenmill.engine.request import PoolingParams, Request
from tokenmill.errors import InvalidInputError
from tokenmill.models.traits import attends_both_ways
from tokenmill.request_memory import BYTES_PER_TOKEN_ID, check_cancelled, hold
from tokenmill.text.pooling.formats import Framer, InputFormat, PlainFormat, TemplateFormat
from tokenmill.text.pooling.truncation import Framed, Truncation
from tokenmill.text.templates.chat_template import template_sources
from tokenmill.text.tokenizer import Tokenizer

logger = logging.getLogger(__name__)

_DOCUMENT_PROMPTS = ("document", "passage", "corpus")
_REQUEST_BYTES = 4096
_SMALLEST_NORM = 1e-12

T = TypeVar("T")
Inputs = Mapping[str, object]  # by the name that an error gives each; a text, or {"prompt_token_ids": [...]}


class Pair(NamedTuple):
    query_field: str
    query: object
    field: str
    document: object


@dataclass(frozen=True)
class PoolingBatch(Generic[T]):
    """Holds the requests of one call, and makes a result for each of its inputs from theirs."""

    prepared: list[Prepared]
    parts: list[list[Prepared]]  # for each input: its chunks, after the query's embedding if a cosine is the score
    combine: Callable[[list[Floats]], T]

    @property
    def num_tokens(self) -> int:
        return sum(len(entry.request.prompt_token_ids) for entry in self.prepared)

    def results(self, updates: Iterable[ChoiceUpdate]) -> list[T]:
        vectors = {update.request_id: update.pooled for update in updates if update.pooled is not None}
        return [self.combine([vectors[entry.request.id] for entry in parts]) for parts in self.parts]


class PoolingFormat:
    """Prepares the inputs of one model that embeds or scores."""

    def __init__(self, checkpoint: Checkpoint, tokenizer: Tokenizer, limits: Limits, *, has_own_template: bool) -> None:
        """`has_own_template` says that the user gave the chat template, which then frames every input."""
        config = self._config = checkpoint.pooling
        self._limits = limits
        self.plain = PlainFormat(tokenizer, lowercases=config.lowercases)
        self._bare = PlainFormat(tokenizer, lowercases=config.lowercases, adds_special_tokens=False)
        self._format: InputFormat = self.plain
        template = template_sources(checkpoint.tokenizer_config.get("chat_template")).get("default", "")
        # A chat's template would run on a pair too, and only the roles that it names show what it is for.
        self.frames_pairs = config.task == "score" and ('"document"' in template or "'document'" in template)
        if template and (has_own_template or config.uses_template or self.frames_pairs):
            self._format = TemplateFormat(tokenizer, template, config.template_variables, lowercases=config.lowercases)
        elif config.task == "score" and not attends_both_ways(checkpoint.config):
            logger.warning(
                "no chat template frames a query and a document, so they are only joined; see `chat_template`"
            )

    def truncation(self, is_on: bool = False) -> Truncation:
        """Returns the plain rule for this model's length."""
        return Truncation(max_tokens=self._limits.max_prompt_tokens, is_on=is_on)

    def embeddings(
        self,
        inputs: Inputs,
        truncation: Truncation,
        *,
        prompt_name: object = None,
        dimensions: object = None,
        normalizes: bool | None = None,
        adds_special_tokens: bool = True,
        priority: int = 0,
    ) -> PoolingBatch[Floats]:
        """Prepares one embedding for each input. Token ids are taken as they are, with no prompt or special tokens."""
        width = self._limits.dimensions
        kept = width if dimensions is None else validation.integer("dimensions", dimensions, 1, width)
        normalizes = self._config.normalizes if normalizes is None else normalizes
        frame = (self._format if adds_special_tokens else self._bare).for_texts(self._prompt(prompt_name), truncation)
        parts = [self._prepare(field, value, frame, truncation, priority) for field, value in inputs.items()]

        def combine(vectors: list[Floats]) -> Floats:
            return _unit_length(vectors[0][:kept]) if normalizes else vectors[0][:kept]

        return PoolingBatch([entry for [entry] in parts], parts, combine)

    def scores(
        self,
        pairs: Iterable[Pair],
        truncation: Truncation,
        *,
        instruction: str | None = None,
        applies_sigmoid: bool | None = None,
        priority: int = 0,
        max_chunks: int = sys.maxsize,
    ) -> PoolingBatch[float]:
        """Prepares one score for each pair: a reranker's, or the cosine of two embeddings.

        A document that is split gets the score of its best chunk. All the documents may come to `max_chunks`.
        """
        is_cosine = self._config.task == "embed"
        if instruction and not self._format.takes_prompt:
            raise InvalidInputError("instruction", "has no place in this model's template", "leave it out")
        prompt = self._prompt("query" if is_cosine else None) if instruction is None else instruction
        queries: dict[str, tuple[list[Prepared], Framer]] = {}
        parts, num_chunks = [], 0
        for query_field, query, field, document in pairs:
            if query_field not in queries:
                queries[query_field] = self._prepare_query(query_field, query, prompt, truncation, priority)
            embedded, frame = queries[query_field]
            parts.append(embedded + self._prepare(field, _text(field, document), frame, truncation, priority))
            if (num_chunks := num_chunks + len(parts[-1]) - len(embedded)) > max_chunks:
                raise InvalidInputError("documents", f"come to over {max_chunks} chunks", "split the request")
        applies_sigmoid = self._config.applies_sigmoid if applies_sigmoid is None else applies_sigmoid
        prepared = list({entry.request.id: entry for entries in parts for entry in entries}.values())
        return PoolingBatch(
            prepared, parts, _best_cosine if is_cosine else _best_sigmoid if applies_sigmoid else _best_logit
        )

    def _prepare_query(
        self, field: str, query: object, prompt: str, truncation: Truncation, priority: int
    ) -> tuple[list[Prepared], Framer]:
        """Returns any request for the query's own embedding, and the framer for its documents."""
        if self._config.task == "score":
            return [], self._format.for_documents(field, _text(field, query), prompt, truncation)
        for_query = truncation.for_query
        embedded = self._prepare(
            field, _text(field, query), self._format.for_texts(prompt, for_query), for_query, priority
        )
        return embedded, self._format.for_texts(self._prompt("document"), truncation)

    def _prompt(self, name: object) -> str:
        """Returns the prompt of this name. Every model takes query and document, whether or not it has one for them."""
        config = self._config
        if name is None:
            return config.default_prompt
        name = validation.one_of("prompt_name", name, dict.fromkeys([*config.prompts, "query", *_DOCUMENT_PROMPTS]))
        names = (name, *_DOCUMENT_PROMPTS) if name in _DOCUMENT_PROMPTS else (name,)
        return next(
            filter(None, map(config.prompts.get, names)), "" if name in config.prompts else config.default_prompt
        )

    def _prepare(
        self, field: str, value: object, frame: Framer, truncation: Truncation, priority: int
    ) -> list[Prepared]:
        check_cancelled()
        match value:
            case str():
                framed = frame(field, value)
            case {"prompt_token_ids": ids, **others} if not others:
                framed = self._frame_ids(validation.token_ids(field, ids, self._limits.vocab_size))
            case _:
                validation.refuse(field, 'text or {"prompt_token_ids": [...]}', value)
        first_pooled = 0 if self._config.includes_prompt else framed.prompt_length
        params = PoolingParams(first_pooled, len(framed.before) if framed.has_second_type else 0)
        prepared = []
        for ids in truncation.split(field, framed):
            if not ids:
                raise InvalidInputError(field, "must not be empty")
            if max(ids) >= self._limits.vocab_size:
                raise InvalidInputError(
                    field, f"has the token {max(ids)}, which the model lacks", "leave that text out"
                )
            hold(field, _REQUEST_BYTES + BYTES_PER_TOKEN_ID * len(ids) + 4 * self._limits.dimensions)
            prepared.append(Prepared(None, Request.to_pool(ids, params, priority)))
        return prepared

    def _frame_ids(self, ids: list[int]) -> Framed:
        """Sets apart any special tokens that the ids start and end with, so that truncation keeps them."""
        before, after = self.plain.before, self.plain.after
        if not self.has_special_tokens(ids):
            return Framed([], ids, [])
        return Framed(before, ids[len(before) : len(ids) - len(after)], after)

    def has_special_tokens(self, ids: Sequence[object]) -> bool:
        before, after = self.plain.before, self.plain.after
        ends = [*ids[: len(before)], *ids[len(ids) - len(after) :]]
        return len(ids) >= len(before) + len(after) and ends == before + after


def name_each(field: str, value: object) -> dict[str, object]:
    """Returns one input or a list of them, by the names that errors give them."""
    if isinstance(value, str | bytes | Mapping) or not isinstance(value, Iterable):
        return {field: value}
    return {f"{field}[{index}]": item for index, item in enumerate(value)}


def pair_up(queries: Inputs, documents: Inputs, field: str) -> list[Pair]:
    """Pairs one query with each document, or several with as many. An error calls the queries `field`."""
    if len(queries) not in (1, len(documents)):
        cause = f"has {len(queries)} texts for {len(documents)} documents"
        raise InvalidInputError(field, cause, "give one, or one for each")
    firsts = list(queries.items()) * (len(documents) if len(queries) == 1 else 1)
    return [Pair(*first, *second) for first, second in zip(firsts, documents.items(), strict=True)]


def _text(field: str, value: object) -> str:
    if not isinstance(value, str):
        raise InvalidInputError(field, f"must be text, not {reprlib.repr(value)}")
    return value


def _unit_length(vector: Floats) -> Floats:
    """Normalizes without BLAS, whose order of summing follows its threads."""
    wide = vector.astype(np.float64)
    return np.asarray(wide / max(np.sqrt(np.sum(wide * wide)), _SMALLEST_NORM), np.float32)


def _best_cosine(vectors: list[Floats]) -> float:
    query, *chunks = map(_unit_length, vectors)
    return max(float(np.sum(query * chunk, dtype=np.float64)) for chunk in chunks)


def _best_logit(vectors: list[Floats]) -> float:
    """Returns the highest logit. Of two labels, the second stands for relevance."""
    return max(float(vector[-1]) for vector in vectors)


def _best_sigmoid(vectors: list[Floats]) -> float:
    return float(np.exp(-np.logaddexp(0, -_best_logit(vectors))))
