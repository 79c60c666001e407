"""Allocates large buffers straight from the operating system."""

import mmap

from tokenmill.errors import ModelLoadError
from tokenmill.resources import format_bytes, prefer_huge_pages


def reserve(size: int) -> mmap.mmap:
    """Returns address space whose pages take memory only once they are touched."""
    try:
        pages = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    except OSError as error:
        raise ModelLoadError(
            f"{format_bytes(size)} of memory could not be reserved ({error.strerror}); "
            "raise the process's limits, or set a smaller `kv_cache_memory_bytes`"
        ) from None
    prefer_huge_pages(pages)
    return pages
