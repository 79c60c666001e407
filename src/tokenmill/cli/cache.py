"""Show the sizes of the caches of packed weights and of prefixes, or clear them."""

import argparse
from collections import Counter
from collections.abc import Sequence

from tokenmill.backends.cpu.weight_cache import PARTIAL_FILES, WeightCache
from tokenmill.checkpoint.files import user_path
from tokenmill.checkpoint.local.catalog import read_catalog
from tokenmill.checkpoint.local.model import location
from tokenmill.checkpoint.local.names import match_name
from tokenmill.cli.reporting import CommandError
from tokenmill.engine.cache.disk.store import Store
from tokenmill.options import Options
from tokenmill.resources import format_bytes

_UNKNOWN = "an unknown model"


def main(arguments: Sequence[str]) -> None:
    parser = argparse.ArgumentParser("tokenmill cache", description=__doc__)
    parser.add_argument("action", nargs="?", choices=("show", "clear"), default="show")
    parser.add_argument("model", nargs="?", help="show or clear only this model's prefixes")
    args = parser.parse_args(arguments)
    try:
        if args.model is None:
            _weights(clears=args.action == "clear")
        _prefixes(args.model, clears=args.action == "clear")
    except OSError as error:
        raise CommandError(f"{error.filename} cannot be used ({error.strerror}); check TOKENMILL_CACHE") from None


def _weights(*, clears: bool) -> None:
    cache = WeightCache()
    sizes, partial_sizes = cache.sizes(), cache.sizes(PARTIAL_FILES)
    summary = f"{len(sizes)} {'entry' if len(sizes) == 1 else 'entries'}, {format_bytes(sum(sizes.values()))}"
    unfinished = f", and {format_bytes(sum(partial_sizes.values()))} in unfinished writes" if partial_sizes else ""
    if clears:
        cache.clear()
        print(f"{cache.folder}: removed {summary}{unfinished}")
    else:
        print(f"{cache.folder}: {summary} of at most {format_bytes(cache.limit)}{unfinished}")


def _prefixes(model: str | None, *, clears: bool) -> None:
    store = Store()
    sizes = store.sizes()
    catalog = read_catalog(Options()) if sizes else {}
    by_place = {str(location(local.path)): local.name for local in catalog.values()}
    names = {model_id: by_place.get(place, place) for model_id, place in store.model_names().items()}
    place = str(location(user_path(model or "")))
    wanted = (match_name(model, catalog), by_place.get(place, place)) if model else ()
    chosen = [model_id for model_id in sizes if model is None or names.get(model_id, _UNKNOWN) in wanted]
    if model is not None and not chosen:
        raise CommandError(f"no prefixes of {model} are cached; `tokenmill cache` lists the models that have some")
    if not chosen:
        return
    if clears:
        store.clear(tuple(chosen))
    by_name: Counter[str] = Counter()
    for model_id in chosen:  # a model has an id for each of its formats and releases
        by_name[names.get(model_id, _UNKNOWN)] += sizes[model_id]
    print(f"{store.folder}: {'removed ' if clears else ''}{format_bytes(by_name.total())}")
    for name, size in by_name.most_common():
        print(f"{format_bytes(size):>12}  {name if name.isprintable() else ascii(name)}")
