"""Answers a question from a folder of text files, through one tokenmill server. docs/embeddings.md starts it."""

import argparse
import textwrap
from pathlib import Path

import numpy as np
from openai import OpenAI

PASSAGE_CHARACTERS, BATCH, CANDIDATES, SOURCES = 800, 256, 20, 3


def read_passages(folder: Path) -> list[tuple[str, str]]:
    """Returns each paragraph, or each part of a long one, with the name of its file."""
    return [
        (str(path.relative_to(folder)), passage)
        for path in sorted(folder.rglob("*"))
        if path.suffix.lower() in (".md", ".txt") and path.is_file()
        for paragraph in path.read_text("utf-8-sig", "replace").split("\n\n")
        for passage in textwrap.wrap(paragraph, PASSAGE_CHARACTERS)
    ]


def embed(client: OpenAI, model: str, texts: list[str], prompt_name: str) -> np.ndarray:
    extra = {"prompt_name": prompt_name, "truncate": True, "use_activation": True}
    batches = (texts[start : start + BATCH] for start in range(0, len(texts), BATCH))
    replies = (client.embeddings.create(model=model, input=batch, extra_body=extra) for batch in batches)
    return np.array([item.embedding for reply in replies for item in reply.data])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("question")
    parser.add_argument("--url", default="http://127.0.0.1:8000/v1")
    parser.add_argument("--api-key", default="none")
    parser.add_argument("--embedder", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--reranker", default="cross-encoder/ms-marco-MiniLM-L6-v2")
    parser.add_argument("--chat-model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    args = parser.parse_args()
    client = OpenAI(base_url=args.url, api_key=args.api_key)
    if not (passages := read_passages(args.folder)):
        parser.error(f"{args.folder} has no .md or .txt file with text in it")

    # Embeddings find candidates cheaply.
    vectors = embed(client, args.embedder, [text for _, text in passages], "document")
    [question] = embed(client, args.embedder, [args.question], "query")
    candidates = [passages[index] for index in np.argsort(-vectors @ question)[:CANDIDATES]]

    # The reranker reads the question beside each candidate, which is slower and more accurate.
    body = {"model": args.reranker, "query": args.question, "documents": [text for _, text in candidates]}
    ranking = client.post("/rerank", body=body | {"top_n": SOURCES, "truncate": True}, cast_to=object)
    sources = [candidates[result["index"]] for result in ranking["results"]]

    context = "\n\n".join(text for _, text in sources)
    messages = [{"role": "user", "content": f"{context}\n\nAnswer from the text above. {args.question}"}]
    reply = client.chat.completions.create(model=args.chat_model, messages=messages, temperature=0, max_tokens=200)
    print(reply.choices[0].message.content)
    print("\nSources:", ", ".join(dict.fromkeys(name for name, _ in sources)))


if __name__ == "__main__":
    main()
