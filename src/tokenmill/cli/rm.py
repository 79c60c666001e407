"""Delete models, with their packed weights and their prefixes."""

from collections.abc import Sequence

from tokenmill.api.disk_use import CacheContents, ModelOnDisk
from tokenmill.checkpoint.local.catalog import read_catalog, require_model
from tokenmill.cli import flags
from tokenmill.cli.reporting import CommandError
from tokenmill.resources import format_bytes


def main(arguments: Sequence[str]) -> None:
    parser = flags.UsageParser("tokenmill rm", description=__doc__, allow_abbrev=False)
    parser.add_argument("models", nargs="+", metavar="MODEL", help="a name from `tokenmill list`, or its last part")
    flags.add_place_flags(parser.add_argument)
    args = parser.parse_args(arguments)
    catalog = read_catalog(flags.options(args))
    models = {model.name: model for model in [require_model(name, catalog) for name in args.models]}
    for model in models.values():
        if model.weight_format:
            raise CommandError(f"{model.weight_format} is only a format of {model.name}; name that to delete it all")
    for name, model in models.items():
        on_disk = ModelOnDisk(model)
        use = on_disk.measure(CacheContents.read())
        on_disk.delete(catalog)
        del catalog[name]
        if model.source == "ollama":
            caches = format_bytes(use.packed_weights + use.prefixes)
            print(f"{name}: removed {caches} of caches; its files are Ollama's, and `ollama rm` deletes them")
        else:
            print(f"{name}: removed {format_bytes(sum(use))}")
