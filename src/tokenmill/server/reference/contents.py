"""Puts the API reference in order: its introduction, its sections, and the fields that come first."""

from tokenmill.server.reference import anthropic, ollama, openai, operations, pooling, responses
from tokenmill.server.reference.entry import Section

INTRODUCTION = """\
A server has no API key unless you set one: start it with `--api-key KEY` or `--api-key-file FILE`, or with \
`TOKENMILL_API_KEY` in its environment. Under `tokenmill ovms`, use `--api_key_file` or `API_KEY`.

Send the key as `Authorization: Bearer KEY` or as `x-api-key: KEY`. Every route that needs a key takes either header, \
and answers 401 without one. A server that has no key ignores both, so give any text to a client that insists on one."""

SECTIONS = (
    Section(
        "OpenAI",
        "Chat Completions, Completions, Responses and the list of models.",
        (openai.CHAT, openai.COMPLETIONS, *responses.ENTRIES, *openai.MODELS),
        base_path="/v1",
    ),
    Section("Anthropic", "The Messages API.", anthropic.ENTRIES, base_path=""),
    Section("Embeddings and ranking", "These need an embedding model or a reranker.", pooling.ENTRIES),
    Section("Ollama", "Chat, generate and pull stream unless `stream` is false.", ollama.ENTRIES, base_path=""),
    Section("Tokens", "From text to token ids, and back.", operations.TOKEN_ENTRIES),
    Section("Operations", "Health, metrics, caches and adapters.", operations.SERVER_ENTRIES),
    Section(
        "OpenVINO Model Server",
        "Its own routes. Those that it shares with OpenAI's API are named above, as aliases under `/v3`.",
        (*pooling.OVMS_ENTRIES, *operations.OVMS_ENTRIES),
        base_path="/v3",
    ),
)

# These follow a request's required fields, in this order. The API page folds the others away.
MAIN_FIELDS = (
    *("model", "messages", "input", "prompt", "max_tokens", "max_output_tokens", "num_predict", "temperature"),
    *("stream", "system", "instructions", "options", "top_p", "stop", "stop_sequences", "seed", "tools", "tool_choice"),
    *("response_format", "format", "reasoning_effort", "previous_response_id"),
    *("encoding_format", "dimensions", "top_n", "return_documents", "num_ctx", "keep_alive"),
)
