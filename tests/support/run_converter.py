"""Runs llama.cpp's converters on many checkpoints and adapters after one import, which takes longer than they do.

Usage: run_converter.py LLAMA_CPP_SOURCE < a JSON list of commands, each a script's name and its arguments
"""

import gc
import importlib
import json
import multiprocessing
import runpy
import sys


def main():
    source = sys.argv[1]
    sys.path.insert(0, source)
    from conversion import load_all_models
    from conversion.base import TextModel

    # The converter imports these late, so each run would spend seconds importing them again.
    load_all_models()
    for module in ("torch._dynamo", "transformers.models.auto.tokenization_auto"):
        importlib.import_module(module)

    # It knows a byte-level vocabulary by a hash of published ones, and ours is made up.
    TextModel.get_vocab_base_pre = lambda *_: "gpt-2"

    def convert(script, *arguments):
        sys.argv[1:] = arguments
        runpy.run_path(f"{source}/{script}", run_name="__main__")

    gc.freeze()
    for command in json.load(sys.stdin):  # its flags are kept in its classes, so each run needs a process
        process = multiprocessing.get_context("fork").Process(target=convert, args=command)
        process.start()
        process.join()
        if process.exitcode:
            sys.exit(f"{' '.join(command)} failed")


if __name__ == "__main__":
    main()
