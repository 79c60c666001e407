"""Large buffers, straight from the system."""

import mmap

from tokenmill.errors import ModelLoadError
from tokenmill.resources import format_bytes, prefer_huge_pages


def reserve(size: int) -> mmap.mmap:
    """Address space whose pages exist once they are touched."""
    try:
        pages = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    except OSError as error:
        raise ModelLoadError(
            f"{format_bytes(size)} of memory could not be reserved ({error.strerror}); "
            "raise the process's limits, or set a smaller `kv_cache_memory_bytes`"
        ) from None
    prefer_huge_pages(pages)
    return pages


def round_up(size: int, step: int) -> int:
    return -(-size // step) * step
