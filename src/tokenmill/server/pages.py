"""Serves the chat page and the API page, which are plain files, and renders the chat's Markdown."""

from collections.abc import Iterator
from pathlib import Path

from pydantic import Field
from starlette.responses import PlainTextResponse, Response

from tokenmill.errors import InvalidInputError
from tokenmill.server.body import Fields
from tokenmill.server.endpoint import Route
from tokenmill.server.markdown.process import MarkdownProcess
from tokenmill.server.service import Call

_PATH_OF_PAGE = {"index.html": "/", "docs.html": "/docs"}
_MEDIA_TYPES = {".html": "text/html", ".js": "text/javascript", ".css": "text/css", ".svg": "image/svg+xml"}
_HEADERS = {
    # Even if model output did become markup, it could neither run nor fetch anything.
    "content-security-policy": (
        "default-src 'self'; img-src 'self' data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
    ),
    "x-content-type-options": "nosniff",
    "referrer-policy": "same-origin",  # under no-referrer, some browsers post with the Origin "null"
    "cache-control": "no-cache",
}
_MAX_MARKDOWN = 2**19  # characters
_markdown = MarkdownProcess()


class MarkdownFields(Fields):
    texts: list[str] = Field(max_length=1000, fail_fast=True)
    unfinished: bool = False


def page_routes() -> Iterator[Route]:
    """Yields the pages' routes. No file needs a key: they hold no secret, and the key is typed on the chat page."""
    yield from (_route(file) for file in (Path(__file__).parent / "page").iterdir() if file.suffix in _MEDIA_TYPES)
    yield Route("POST", "/page/markdown", _render_markdown, MarkdownFields, is_listed=False, is_logged=False)


async def _render_markdown(call: Call, fields: MarkdownFields) -> Response:
    if sum(map(len, fields.texts)) > _MAX_MARKDOWN:
        raise InvalidInputError("texts", f"have over {_MAX_MARKDOWN} characters", "split the request")
    return Response(
        await _markdown.render(fields.texts, is_unfinished=fields.unfinished), media_type="application/json"
    )


def _route(file: Path) -> Route:
    content = file.read_bytes()

    async def send_file(call: Call) -> Response:
        if file.name == "index.html" and "text/html" not in call.request.headers.get("accept", ""):
            return PlainTextResponse("Ollama is running", headers=_HEADERS)  # as its clients check before they start
        return Response(content, headers=_HEADERS, media_type=_MEDIA_TYPES[file.suffix])

    return Route("GET", _PATH_OF_PAGE.get(file.name, f"/page/{file.name}"), send_file, needs_key=False, is_listed=False)
