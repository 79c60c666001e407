import os

import psutil
import pytest

from tokenmill import resources

GIB = 2**30
V2, V1 = "sys/fs/cgroup/", "sys/fs/cgroup/cpu/"


def write(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{text}\n")
    return root


@pytest.mark.parametrize(
    ("affinity", "files", "expected"),
    [
        (64, {V2 + "cpu.max": "250000 100000"}, 2),
        (64, {V2 + "cpu.max": "50000 100000"}, 1),
        (3, {V2 + "cpu.max": "max 100000"}, 3),
        (64, {V1 + "cpu.cfs_quota_us": 250000, V1 + "cpu.cfs_period_us": 100000}, 2),
        (3, {V1 + "cpu.cfs_quota_us": -1, V1 + "cpu.cfs_period_us": 100000}, 3),
        (
            64,
            {"proc/self/cgroup": "0::/a/b", V2 + "a/cpu.max": "400000 100000", V2 + "a/b/cpu.max": "max 1"},
            4,
        ),
        (
            64,
            {
                "proc/self/cgroup": "2:cpu,cpuacct:/a",
                V1 + "a/cpu.cfs_quota_us": 5,
                V1 + "a/cpu.cfs_period_us": 1,
            },
            5,
        ),
        (
            4,
            {f"sys/devices/system/cpu/cpu{i}/topology/thread_siblings_list": f"{i % 2},{i % 2 + 2}" for i in range(4)},
            2,
        ),
    ],
)
def test_threads_fit_the_container(tmp_path, monkeypatch, affinity, files, expected):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(affinity)))
    monkeypatch.setattr(os, "cpu_count", lambda: 64)
    monkeypatch.setattr(os, "environ", {"MKL_NUM_THREADS": "7"})
    assert resources.usable_cores(write(tmp_path, files)) == expected
    resources.cap_library_threads(tmp_path)
    capped = dict.fromkeys(["OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "RAYON_NUM_THREADS"], str(expected))
    assert os.environ == capped | {"MKL_NUM_THREADS": "7"}


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        (
            {
                "memory.max": 4 * GIB,
                "memory.current": 7 * GIB // 2,
                "memory.stat": f"anon 1\ninactive_file {3 * GIB}",
            },
            3.5,
        ),
        (
            {
                "memory/memory.limit_in_bytes": 4 * GIB,
                "memory/memory.usage_in_bytes": 7 * GIB // 2,
                "memory/memory.stat": f"inactive_file 0\ntotal_inactive_file {3 * GIB}",
            },
            3.5,
        ),
        ({"memory.max": "max", "memory.current": GIB}, 20),
        ({"memory.max": "max", "memory.high": 3 * GIB, "memory.current": GIB}, 2),
        ({"memory.max": 100 * GIB, "memory.current": GIB}, 20),
    ],
)
def test_memory_fits_the_container(tmp_path, monkeypatch, files, expected):
    machine = psutil.virtual_memory()._replace(free=5, available=20 * GIB)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: machine)
    write(tmp_path / V2, files)
    assert resources.available_memory(tmp_path) == expected * GIB


def test_each_rank_gets_whole_cores_of_one_socket(tmp_path, monkeypatch):
    for cpu in range(8):  # sockets alternate, and each core has two threads
        values = {"thread_siblings_list": f"{cpu % 4},{cpu % 4 + 4}", "physical_package_id": cpu % 2}
        write(tmp_path / f"sys/devices/system/cpu/cpu{cpu}/topology", values)
    pinned = []
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(8)))
    monkeypatch.setattr(os, "sched_setaffinity", lambda _, cpus: pinned.append(sorted(cpus)))
    for place, count in [(0, 2), (1, 2), (3, 4), (7, 8)]:
        resources.pin_to_share(place, count, tmp_path)
    assert pinned == [[0, 2, 4, 6], [1, 3, 5, 7], [3, 7], [3, 7]]
    assert resources.count_sockets(tmp_path) == 2
