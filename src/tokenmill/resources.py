"""Makes the calls that are particular to Linux: for cores, memory, cgroups, pages and open files.

A port to another system starts here. Sizes in bytes are also parsed and formatted here.
"""

import fcntl
import gc
import mmap
import os
import re
import resource
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import BinaryIO, NamedTuple

from tokenmill.errors import ModelLoadError

_ROOT = Path("/")
_LIBRARY_POOLS = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "RAYON_NUM_THREADS")
# The files of the limit and the usage, and the statistics that count reclaimable file pages, in cgroup v2 and v1.
_MEMORY_FILES = (
    ("memory.max", "memory.current", ("inactive_file", "active_file")),
    ("memory.high", "memory.current", ("inactive_file", "active_file")),
    ("memory.limit_in_bytes", "memory.usage_in_bytes", ("total_inactive_file", "total_active_file")),
)
_AT_FDCWD, _RENAME_EXCHANGE = -100, 2


class _Core(NamedTuple):
    socket: tuple[str, ...]
    cpus: list[int]


def usable_cores(root: Path = _ROOT) -> int:
    """Counts the physical cores in the affinity mask, up to the CPU quota of the tightest cgroup."""
    cores = len(_cores(root))
    for group in _cgroups(root, "cpu"):
        quota = _words(group / "cpu.max")
        quota = quota or _words(group / "cpu.cfs_quota_us") + _words(group / "cpu.cfs_period_us")
        if len(quota) == 2 and quota[0].isdigit():
            cores = min(cores, int(quota[0]) // int(quota[1]))
    return max(cores, 1)


def share_of_cores(num_processes: int, max_threads: int) -> int:
    """Returns how many threads each process gets when several share this machine."""
    return max(min(usable_cores() // num_processes, max_threads), 1)


def count_sockets(root: Path = _ROOT) -> int:
    return len({core.socket for core in _cores(root)})


def pin_to_share(index: int, count: int, root: Path = _ROOT) -> None:
    """Pins this thread, and those that it starts, to one of `count` equal shares of the cores, in socket order."""
    cores = _cores(root)
    first = index * len(cores) // count
    share = cores[first : first + max(len(cores) // count, 1)]
    os.sched_setaffinity(0, [cpu for core in share for cpu in core.cpus])


def schedule_as_batch() -> None:
    """Keeps this thread, and those that it starts, from preempting others when they wake."""
    with suppress(AttributeError, OSError):
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


def lower_priority(thread_id: int, niceness: int) -> None:
    """Makes a thread, named by its native id, yield to others. At 10 it gets about a tenth of a contested core."""
    with suppress(OSError):  # it has just ended, or its priority is lower already
        os.setpriority(os.PRIO_PROCESS, thread_id, niceness)


def cap_library_threads(root: Path = _ROOT) -> None:
    """Keeps BLAS, OpenMP and the tokenizer from starting a thread for each core that they can see."""
    cores = usable_cores(root)
    if cores < (os.cpu_count() or 1):
        for variable in _LIBRARY_POOLS:
            os.environ.setdefault(variable, str(cores))


def available_memory(root: Path = _ROOT) -> int:
    """Returns the bytes that can be allocated without swapping or breaking a cgroup's limit."""
    import psutil  # only a load needs it

    available: int = psutil.virtual_memory().available
    for group in _cgroups(root, "memory"):
        for limit_file, usage_file, reclaimable in _MEMORY_FILES:
            values = _words(group / limit_file) + _words(group / usage_file)
            if len(values) == 2 and values[0].isdigit():
                words = _words(group / "memory.stat")
                stats = dict(zip(words[::2], words[1::2], strict=False))
                in_use = int(values[1]) - sum(int(stats.get(name, 0)) for name in reclaimable)
                available = min(available, int(values[0]) - in_use)
    return max(available, 0)


def start_time() -> float:
    """Returns when this process started, in seconds since the epoch."""
    import psutil

    return float(psutil.Process().create_time())


def peak_memory() -> int:
    """Returns the most bytes that this process has had resident."""
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


def reserve_pages(size: int) -> mmap.mmap:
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


def prefer_huge_pages(pages: mmap.mmap) -> None:
    """Asks for transparent huge pages, which are faster to read through. Not every kernel has them."""
    with suppress(AttributeError, OSError):
        pages.madvise(mmap.MADV_HUGEPAGE)


def release_pages(pages: mmap.mmap, start: int, length: int) -> None:
    """Gives reserved pages back to the system. They read as zeros afterwards."""
    pages.madvise(mmap.MADV_DONTNEED, start, length)


def trim_heap() -> None:
    """Gives the heap's free pages back to the system. Only glibc keeps them, and only it has this call."""
    import ctypes  # which would slow `import tokenmill`

    with suppress(AttributeError):
        ctypes.CDLL(None).malloc_trim(0)


def reclaim_memory() -> None:
    """Frees a model that nothing uses. Its reference cycles are old, so Python might not collect them for hours."""
    gc.collect()
    trim_heap()


def lock_file(file: BinaryIO) -> None:
    """Locks an open file until it is closed or the process dies. Not every file system has locks."""
    with suppress(OSError):
        fcntl.flock(file, fcntl.LOCK_EX)


def try_lock_file(file: BinaryIO) -> bool:
    """Locks a file as `lock_file` does, but returns false at once if another process holds it."""
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        return not isinstance(error, BlockingIOError)
    return True


def is_locked(file: BinaryIO) -> bool:
    """Tells whether `lock_file` holds another opening of this file."""
    try:
        fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    return False


def raise_open_file_limit() -> None:
    """Raises the soft limit on open files to the hard limit, where that is allowed."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))


def close_files_above(descriptor: int) -> None:
    os.closerange(descriptor + 1, os.sysconf("SC_OPEN_MAX"))


def exchange_paths(one: Path, other: Path) -> bool:
    """Swaps two folders atomically. Returns False where the C library or the file system cannot."""
    import ctypes

    rename = getattr(ctypes.CDLL(None), "renameat2", None)
    return rename is not None and not rename(_AT_FDCWD, bytes(one), _AT_FDCWD, bytes(other), _RENAME_EXCHANGE)


def format_bytes(size: float) -> str:
    for unit, scale in (("GiB", 2**30), ("MiB", 2**20), ("KiB", 2**10)):
        if size >= scale:
            return f"{size / scale:.1f} {unit}"
    return f"{size:.0f} bytes"


def parse_bytes(text: str) -> int:
    """Parses a size with an optional unit, where GB is 10^9, and G or GiB is 2^30."""
    match = re.fullmatch(r"(\d{1,20}(?:\.\d+)?) *(?:([kmgt])(ib?|b)?|b)?", text.strip().lower())
    if not match:
        raise ValueError(text)
    power = " kmgt".index(match[2] or " ")
    return int(float(match[1]) * (1000 if match[3] == "b" else 1024) ** power)


def _cores(root: Path) -> list[_Core]:
    """Returns the physical cores in the affinity mask. psutil only counts those of the whole machine."""
    cores: dict[object, _Core] = {}
    for cpu in sorted(os.sched_getaffinity(0)):
        topology = root / f"sys/devices/system/cpu/cpu{cpu}/topology"
        siblings, socket = (tuple(_words(topology / name)) for name in ("thread_siblings_list", "physical_package_id"))
        cores.setdefault(siblings or cpu, _Core(socket, [])).cpus.append(cpu)
    return sorted(cores.values())


def _cgroups(root: Path, controller: str) -> Iterator[Path]:
    """Yields this process's cgroup folders and their ancestors, since a limit may be set on any of them."""
    mount = root / "sys/fs/cgroup"
    yield from (mount, mount / controller)
    for entry in _words(root / "proc/self/cgroup", separator="\n"):
        _, controllers, path = entry.split(":", 2)
        if not controllers or controller in controllers.split(","):
            group = PurePosixPath(path.lstrip("/"))
            base = mount / controller if controllers else mount
            yield from (base / folder for folder in (group, *group.parents))


def _words(path: Path, separator: str | None = None) -> list[str]:
    try:
        return [word for word in path.read_text().split(separator) if word]
    except OSError:
        return []
