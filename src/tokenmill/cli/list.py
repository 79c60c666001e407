"""List the models on this machine, with all the disk that each takes."""

import json
from collections.abc import Sequence
from typing import Any

from tokenmill.api.disk_use import CacheContents, ModelOnDisk
from tokenmill.api.model_card import read_card
from tokenmill.checkpoint.local.catalog import read_catalog
from tokenmill.checkpoint.local.model import LocalModel
from tokenmill.cli import flags
from tokenmill.cli.reporting import report
from tokenmill.cli.tables import print_table
from tokenmill.errors import TokenmillError
from tokenmill.options import Options
from tokenmill.resources import format_bytes
from tokenmill.spelling import FLAGS

_SIZES = ("disk_bytes", "files_bytes", "packed_weights_bytes", "prefixes_bytes")


def main(arguments: Sequence[str]) -> None:
    parser = flags.UsageParser("tokenmill list", description=__doc__, allow_abbrev=False)
    parser.add_argument("--json", action="store_true", help="print a JSON list in place of the table")
    parser.add_argument("--all", action="store_true", help="include the models that cannot run, with the reason")
    flags.add_place_flags(parser.add_argument)
    args = parser.parse_args(arguments)
    options = flags.options(args)
    catalog, caches = read_catalog(options), CacheContents.read()
    entries = [_describe(model, caches, options) for model in catalog.values()]
    shown = [entry for entry in entries if args.all or "problem" not in entry]
    if args.json:
        print(json.dumps(shown, indent=2))
        return
    print_table(("NAME", "TASK", "FORMAT", "SOURCE", "DISK", "FILES", "PACKED", "PREFIXES"), [*map(_row, shown)])
    for entry in shown:
        if "problem" in entry:
            report(f"{entry['name']} cannot run: {entry['problem']}")
    if hidden := len(entries) - len(shown):
        report(f"{hidden} more cannot run; --all shows why")
    elif not entries:
        report("there are no models yet; download one with `tokenmill pull org/name`")


def _describe(model: LocalModel, caches: CacheContents, options: Options) -> dict[str, Any]:
    use = ModelOnDisk(model).measure(caches)
    entry: dict[str, Any] = {"name": model.name, "source": model.source, "path": str(model.path)}
    entry |= dict(zip(_SIZES, (sum(use), *use), strict=True))
    try:
        card = read_card(model, options)
    except TokenmillError as error:
        return entry | {"problem": FLAGS.explain(error)}
    return entry | {"task": card.task, "format": card.format, "quantization": card.quantization}


def _row(entry: dict[str, Any]) -> list[str]:
    stored = f"{entry.get('format', '-')} {entry.get('quantization', '')}".strip()
    sizes = (format_bytes(entry[key]) if entry[key] else "-" for key in _SIZES)
    return [entry["name"], entry.get("task", "-"), stored, entry["source"], *sizes]
