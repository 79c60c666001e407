import os
import platform
import re
import shutil
import signal
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import pytest

from tests.support.commands import tokenmill
from tests.support.pooling import embed, save_family
from tests.support.scripted import wait_until
from tokenmill import LLM

HERE = Path(__file__).parent
SOURCES = HERE.parents[1] / "csrc" / "abi"
COMMAND = str(Path(sys.executable).with_name("tokenmill"))
# A Python host. Its model parameters are zeros but for the path.
HOST = """
import ctypes, os, sys, time
library, engine = ctypes.CDLL(sys.argv[1]), ctypes.c_void_p()
os.chdir("/proc")
os.environ.update(PYTHONHOME="/nowhere", PYTHONPATH="/nowhere")
reading, writing = os.pipe2(0)
library.vllm_last_error.restype = ctypes.c_char_p
status = library.vllm_engine_load((ctypes.c_char_p * 13)(sys.argv[2].encode()), ctypes.byref(engine))
os.close(writing)
assert os.read(reading, 1) == b""
print(status, library.vllm_last_error().decode(), flush=True)
"""


def test_a_program_compiled_against_the_last_release_runs_on_the_installed_library(build, run, tiny):
    sources = HERE / "checks.c", HERE / "layout.c"
    done = run(build("cc", f"-I{HERE.parent / 'data/release'}", "-pthread", *sources), tiny)
    assert done.stdout == "passed\n", done.stderr


def test_the_header_keeps_the_layout():
    subprocess.run(["cc", "-fsyntax-only", f"-I{SOURCES}", HERE / "layout.c"], check=True)  # its assertions are static


@pytest.mark.parametrize("sanitizer", ["address,undefined", "thread"])
def test_the_checks_pass_under_a_sanitizer(run, tiny, tmp_path, sanitizer):
    flags = [f"-fsanitize={sanitizer}", "-fno-sanitize-recover=all", "-g", "-pthread", f"-I{SOURCES}"]
    whole = tmp_path / "library.cpp"  # as one file, it compiles in a third of the time
    whole.write_text("".join(f'#include "{source}"\n' for source in sorted(SOURCES.glob("*.cpp"))))
    subprocess.run(["cc", *flags, "-c", HERE / "checks.c"], cwd=tmp_path, check=True)
    build_flags = ["-std=c++20", f'-DTOKENMILL_VERSION="{version("tokenmill")}"', whole, "checks.o", "-o", "checks"]
    subprocess.run(["c++", *flags, *build_flags], cwd=tmp_path, check=True)
    # Older sanitizers cannot start where addresses are widely randomized.
    steady = [shutil.which("setarch"), platform.machine(), "-R"]
    steady = steady if subprocess.run([*steady, "true"], capture_output=True).returncode == 0 else []
    done = run(*steady, tmp_path / "checks", tiny, TOKENMILL_COMMAND=COMMAND)
    assert (done.returncode, done.stdout) == (0, "passed\n"), done.stderr
    assert "Sanitizer" not in done.stderr


def test_embeddings_have_the_bits_of_python_s(build, run, tiny, tmp_path):
    program, texts = build("cc", HERE / "embed.c"), ["ab c", "", "é"]
    done = run(program, save_family(tmp_path, "bert"), tiny, *texts)
    *rows, tokens = done.stdout.splitlines()
    with LLM(tmp_path) as llm:
        assert [list(map(float.fromhex, row.split())) for row in rows] == embed(llm, texts).tolist(), done.stderr
    assert (tokens, done.returncode) == ("10 tokens", 0), done.stderr


def test_no_exception_crosses_the_boundary(build, run, tiny):
    assert run(build("c++", HERE / "throwing.cpp"), tiny).stdout.splitlines() == [
        "3 oats",
        "4 a callback threw something that is no std::exception",
        "3 the logits processor failed: rye",
        "0 ",
    ]


def test_it_exports_the_header_and_nothing_else(library):
    symbols = subprocess.check_output(["nm", "-D", "--defined-only", library], text=True).split()[2::3]
    declared = re.findall(r"^VLLM_API [^(]*?(\w+)\(", (SOURCES / "vllm.h").read_text(), re.MULTILINE)
    assert sorted(symbols) == sorted(declared)
    assert "python" not in subprocess.check_output(["readelf", "-d", library], text=True)


def test_pkg_config_agrees_with_c_config(library):
    if not shutil.which("pkg-config"):
        pytest.skip("pkg-config is not installed")
    folder = tokenmill("c-config", "--pkgconfigdir").stdout.strip()
    command = ["pkg-config", "--cflags", "--libs", "vllm"]
    flags = subprocess.check_output(command, env=os.environ | {"PKG_CONFIG_PATH": folder}, text=True)
    assert (
        flags.replace("/lib/pkgconfig/../..", "").split() == tokenmill("c-config", "--cflags", "--libs").stdout.split()
    )
    assert tokenmill("c-config").returncode == 2


def test_a_python_host_loads_it(run, library, tiny):
    assert run(sys.executable, "-c", HOST, f".{library}", tiny).stdout == "0 \n"


def test_a_library_that_was_moved_says_how_to_find_the_engine(run, library, tiny, tmp_path):
    host = [sys.executable, "-c", HOST, shutil.copy(library, tmp_path), tiny]
    if not Path("/bin/tokenmill").exists():
        assert re.fullmatch(r"2 there is no bin/tokenmill .* set TOKENMILL_COMMAND .*\n", run(*host).stdout)
    assert run(*host, TOKENMILL_COMMAND="/nowhere").stdout.startswith("2 /nowhere cannot be started")
    assert run(*host, TOKENMILL_COMMAND=shutil.which("true")).stdout.startswith("2 the engine's process has ended")
    assert run(*host, TOKENMILL_COMMAND=COMMAND).stdout == "0 \n"


@pytest.mark.parametrize("forks", [False, True])
def test_the_worker_ends_with_its_host(library, tiny, forks):
    script = HOST + f"{forks} and os.fork()\nprint(flush=True)\nsys.stdin.read()"
    command = [sys.executable, "-c", script, library, tiny]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as host:
        assert [host.stdout.readline(), host.stdout.readline()] == ["0 \n", "\n"]
        worker = Path(f"/proc/{host.pid}/task/{host.pid}/children").read_text().split()[0]
        host.send_signal(signal.SIGKILL)
        wait_until(lambda: not _is_running(worker))


def _is_running(process):
    try:
        return "zombie" not in Path(f"/proc/{process}/status").read_text()
    except OSError:
        return False
