"""Show the size of the cache of packed weights, or clear it."""

import argparse
from collections.abc import Sequence

from tokenmill.backends.cpu.weight_cache import PARTIAL_FILES, WeightCache
from tokenmill.cli.reporting import CommandError
from tokenmill.resources import format_bytes


def main(arguments: Sequence[str]) -> None:
    parser = argparse.ArgumentParser("tokenmill cache", description=__doc__)
    parser.add_argument("action", nargs="?", choices=("show", "clear"), default="show")
    action = parser.parse_args(arguments).action
    try:
        cache = WeightCache()
        sizes, partial_sizes = cache.sizes(), cache.sizes(PARTIAL_FILES)
        if action == "clear":
            cache.clear()
    except OSError as error:
        raise CommandError(f"{error.filename} cannot be used ({error.strerror}); check TOKENMILL_CACHE") from None
    summary = f"{len(sizes)} {'entry' if len(sizes) == 1 else 'entries'}, {format_bytes(sum(sizes.values()))}"
    unfinished = f", and {format_bytes(sum(partial_sizes.values()))} in unfinished writes" if partial_sizes else ""
    if action == "clear":
        print(f"{cache.folder}: removed {summary}{unfinished}")
    else:
        print(f"{cache.folder}: {summary} of at most {format_bytes(cache.limit)}{unfinished}")
