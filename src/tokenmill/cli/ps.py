"""List the models that a running server has loaded."""

import json
import os
from collections.abc import Sequence
from datetime import UTC, datetime, timedelta
from typing import Any

import httpx2

from tokenmill.cli import flags
from tokenmill.cli.reporting import CommandError
from tokenmill.cli.tables import print_table
from tokenmill.resources import format_bytes

_URL = "http://127.0.0.1:8000"
_FOR_EVER = timedelta(days=365 * 30)


def main(arguments: Sequence[str]) -> None:
    parser = flags.UsageParser("tokenmill ps", description=__doc__, allow_abbrev=False)
    parser.add_argument("--url", default=_URL, help=f"of the server (default: {_URL})")
    parser.add_argument("--api-key", metavar="KEY", help="(default: $TOKENMILL_API_KEY, or none)")
    parser.add_argument("--json", action="store_true", help="print a JSON list in place of the table")
    args = parser.parse_args(arguments)
    url = (args.url if "://" in args.url else f"http://{args.url}").rstrip("/").removesuffix("/v1")
    key = args.api_key or os.environ.get("TOKENMILL_API_KEY")
    try:
        reply = httpx2.get(f"{url}/api/ps", headers={"authorization": f"Bearer {key}"} if key else {}, trust_env=False)
        if not reply.is_success:
            raise CommandError(f"{url} answered {reply.status_code}: {reply.json()['error']}")
        models = reply.json()["models"]
        rows = [*map(_row, models)]
    except (httpx2.HTTPError, httpx2.InvalidURL):
        raise CommandError(f"no server answers at {url}; start `tokenmill serve`, or give --url") from None
    except (ValueError, LookupError, TypeError):
        raise CommandError(f"what answers at {url} is not tokenmill; check --url") from None
    if args.json:
        print(json.dumps(models, indent=2))
    else:
        print_table(("NAME", "WEIGHTS", "DEVICE", "CONTEXT", "UNLOADS"), rows)


def _row(model: dict[str, Any]) -> list[str]:
    left = datetime.fromisoformat(model["expires_at"]) - datetime.now(UTC)
    unloads = "never" if left > _FOR_EVER else f"in {timedelta(seconds=max(round(left.total_seconds()), 0))}"
    name, device = str(model["name"]).removesuffix(":latest"), "gpu" if model["size_vram"] else "cpu"
    return [name, format_bytes(model["size"]), device, str(model["context_length"]), unloads]
