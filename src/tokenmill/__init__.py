"""Runs open language models, fast and repeatably."""

from tokenmill.api.llm import LLM, AsyncLLM
from tokenmill.api.outputs import CompletionOutput, Delta, RequestOutput
from tokenmill.api.pooling_outputs import EmbeddingOutput, EmbeddingRequestOutput, ScoringOutput, ScoringRequestOutput
from tokenmill.engine.events import Logprob, ToolCall
from tokenmill.errors import ContextLengthError, GenerationError, InvalidInputError, ModelLoadError, TokenmillError
from tokenmill.sampling_params import SamplingParams, StructuredOutputsParams

__all__ = [
    "LLM",
    "AsyncLLM",
    "CompletionOutput",
    "ContextLengthError",
    "Delta",
    "EmbeddingOutput",
    "EmbeddingRequestOutput",
    "GenerationError",
    "InvalidInputError",
    "Logprob",
    "ModelLoadError",
    "RequestOutput",
    "SamplingParams",
    "ScoringOutput",
    "ScoringRequestOutput",
    "StructuredOutputsParams",
    "TokenmillError",
    "ToolCall",
]
