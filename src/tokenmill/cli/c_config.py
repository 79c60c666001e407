"""Print what a compiler needs for vllm.h and libvllm."""

import argparse
from collections.abc import Sequence
from importlib.metadata import distribution
from pathlib import Path

from tokenmill.cli.reporting import report


def main(arguments: Sequence[str]) -> None:
    package = Path(str(distribution("tokenmill").locate_file("tokenmill"))).resolve()
    libraries = package / "lib"
    answers = {
        "--cflags": (f"-I{package / 'include'}", "the compiler's flags"),
        "--libs": (f"-L{libraries} -Wl,-rpath,{libraries} -lvllm", "the linker's flags"),
        "--library": (str(libraries / "libvllm.so"), "the library's path, for dlopen"),
        "--pkgconfigdir": (str(libraries / "pkgconfig"), "the folder of vllm.pc, for PKG_CONFIG_PATH"),
    }
    parser = argparse.ArgumentParser("tokenmill c-config", description=__doc__, allow_abbrev=False)
    for flag, (answer, meaning) in answers.items():
        parser.add_argument(flag, dest="answers", action="append_const", const=answer, help=meaning)
    requested = parser.parse_args(arguments).answers
    if not requested:
        parser.error(f"give at least one of {', '.join(answers)}")
    if " " in str(package) and {"--cflags", "--libs"} & set(arguments):
        report(f"a shell will split {package} at its spaces; quote the flags, or build through pkg-config")
    print(*requested)
