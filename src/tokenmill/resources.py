"""How many cores and how much memory this process may really use."""

import os
import re
import resource
import sys
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import NamedTuple

_ROOT = Path("/")
_LIBRARY_POOLS = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "RAYON_NUM_THREADS")
# The limit, the use, and the statistics that count reclaimable file pages, in cgroup v2 and v1.
_MEMORY_FILES = (
    ("memory.max", "memory.current", ("inactive_file", "active_file")),
    ("memory.limit_in_bytes", "memory.usage_in_bytes", ("total_inactive_file", "total_active_file")),
)


class _Core(NamedTuple):
    socket: tuple[str, ...]
    cpus: list[int]


def usable_cores(root: Path = _ROOT) -> int:
    """Physical cores in the affinity mask, lowered to the CPU quota of the tightest cgroup."""
    cores = len(_cores(root))
    for group in _cgroups(root, "cpu"):
        quota = _words(group / "cpu.max")
        quota = quota or _words(group / "cpu.cfs_quota_us") + _words(group / "cpu.cfs_period_us")
        if len(quota) == 2 and quota[0].isdigit():
            cores = min(cores, int(quota[0]) // int(quota[1]))
    return max(cores, 1)


def share_of_cores(count: int, most: int) -> int:
    """The threads for each of `count` processes on this machine."""
    return max(min(usable_cores() // count, most), 1)


def count_sockets(root: Path = _ROOT) -> int:
    return len({core.socket for core in _cores(root)})


def pin_to_share(place: int, count: int, root: Path = _ROOT) -> None:
    """Keep this thread, and those that it starts, to one of `count` equal runs of cores. Sockets' are consecutive."""
    cores = _cores(root)
    first = place * len(cores) // count
    own = cores[first : first + max(len(cores) // count, 1)]
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, [cpu for core in own for cpu in core.cpus])


def cap_library_threads(root: Path = _ROOT) -> None:
    """Keep BLAS, OpenMP and the tokenizer from starting a thread for each core that they can see."""
    cores = usable_cores(root)
    if cores < (os.cpu_count() or 1):
        for variable in _LIBRARY_POOLS:
            os.environ.setdefault(variable, str(cores))


def available_memory(root: Path = _ROOT) -> int:
    """Bytes that can be allocated without swapping or breaking a cgroup's limit."""
    meminfo = _words(root / "proc/meminfo")
    if "MemAvailable:" in meminfo:
        available = int(meminfo[meminfo.index("MemAvailable:") + 1]) * 1024
    else:
        available = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    for group in _cgroups(root, "memory"):
        for limit_file, usage_file, reclaimable in _MEMORY_FILES:
            values = _words(group / limit_file) + _words(group / usage_file)
            if len(values) == 2 and values[0].isdigit():
                words = _words(group / "memory.stat")
                stats = dict(zip(words[::2], words[1::2], strict=False))
                in_use = int(values[1]) - sum(int(stats.get(name, 0)) for name in reclaimable)
                available = min(available, int(values[0]) - in_use)
    return max(available, 0)


def peak_memory() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def format_bytes(size: float) -> str:
    for unit, scale in (("GiB", 2**30), ("MiB", 2**20), ("KiB", 2**10)):
        if size >= scale:
            return f"{size / scale:.1f} {unit}"
    return f"{size:.0f} bytes"


def parse_bytes(text: str) -> int:
    """A size with an optional unit: GB is 10^9, and G or GiB is 2^30."""
    match = re.fullmatch(r"(\d{1,20}(?:\.\d+)?) *(?:([kmgt])(ib?|b)?|b)?", text.strip().lower())
    if not match:
        raise ValueError(text)
    power = " kmgt".index(match[2] or " ")
    return int(float(match[1]) * (1000 if match[3] == "b" else 1024) ** power)


def _cores(root: Path) -> list[_Core]:
    """The physical ones in the affinity mask."""
    cores: dict[object, _Core] = {}
    for cpu in sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else range(os.cpu_count() or 1):
        topology = root / f"sys/devices/system/cpu/cpu{cpu}/topology"
        siblings, socket = (tuple(_words(topology / name)) for name in ("thread_siblings_list", "physical_package_id"))
        cores.setdefault(siblings or cpu, _Core(socket, [])).cpus.append(cpu)
    return sorted(cores.values())


def _cgroups(root: Path, controller: str) -> Iterator[Path]:
    """This process's cgroup folders and their ancestors, since a limit may be set on any of them."""
    mount = root / "sys/fs/cgroup"
    yield from (mount, mount / controller)
    for entry in _words(root / "proc/self/cgroup", separator="\n"):
        _, controllers, path = entry.split(":", 2)
        if not controllers or controller in controllers.split(","):
            own = PurePosixPath(path.lstrip("/"))
            base = mount / controller if controllers else mount
            yield from (base / folder for folder in (own, *own.parents))


def _words(path: Path, separator: str | None = None) -> list[str]:
    try:
        return [word for word in path.read_text().split(separator) if word]
    except OSError:
        return []
