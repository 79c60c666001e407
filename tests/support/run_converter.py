"""Runs llama.cpp's converter on many checkpoints after one import, which takes longer than they do.

Usage, with the peers' interpreter: run_converter.py LLAMA_CPP_SOURCE < a JSON list of argument lists
"""

import json
import multiprocessing
import sys


def main():
    sys.path.insert(0, sys.argv[1])
    import convert_hf_to_gguf
    from conversion.base import TextModel

    # It knows a byte-level vocabulary by a hash of published ones, and ours is made up.
    TextModel.get_vocab_base_pre = lambda *_: "gpt-2"

    def convert(arguments):
        sys.argv[1:] = arguments
        try:
            convert_hf_to_gguf.main()
        except (Exception, SystemExit) as error:
            print(f"{arguments[0]}: {error!r}")

    for arguments in json.load(sys.stdin):  # its flags are kept in its classes, so each run needs a process
        process = multiprocessing.get_context("fork").Process(target=convert, args=[arguments])
        process.start()
        process.join()


if __name__ == "__main__":
    main()
