"""The texts that a structured output allows, by SmolLM2's vocabulary."""

from dataclasses import replace

import numpy as np

from tokenmill import StructuredOutputsParams
from tokenmill.text.grammars.answers import answer_expression

VOCABULARY, EOS = 49152, 2


class Language:
    def __init__(self, compiler, tokenizer, **structured):
        self._tokenizer = tokenizer
        answer = answer_expression(StructuredOutputsParams(**structured))
        self.grammar = compiler.compile("grammar", replace(answer, lark=f"start: {answer.lark}\n"), frozenset())
        self.matcher = self.grammar.matcher

    def __contains__(self, text):
        matcher, tokens = self.matcher.deep_copy(), self._tokenizer.encode(text)
        return matcher.try_consume_tokens(tokens) == len(tokens) and matcher.is_accepting()

    def walk(self, rng, closers):
        """A random text, or None if it did not end. Half of the steps prefer what may end a part, so that most do."""
        matcher, text = self.matcher.deep_copy(), b""
        for _ in range(150):
            allowed = np.unpackbits(np.frombuffer(matcher.compute_bitmask(), np.uint8), bitorder="little")
            assert not matcher.is_error(), (text, matcher.get_error())
            if allowed[EOS]:
                return text.decode()
            preferred = closers[allowed[closers] > 0]
            pool = preferred if len(preferred) and rng.random() < 0.5 else np.flatnonzero(allowed)
            matcher.consume_token(token := int(rng.choice(pool)))
            text += self._tokenizer.token_bytes(token)
        return None
