"""Runs llama.cpp's converter of adapters many times in one process, since importing it takes longer than a run.

Usage: run_lora_converter.py LLAMA_CPP_SOURCE < a JSON list of argument lists
"""

import json
import runpy
import sys

if __name__ == "__main__":
    source = sys.argv[1]
    sys.path.insert(0, source)
    for arguments in json.load(sys.stdin):
        sys.argv[1:] = arguments
        runpy.run_path(f"{source}/convert_lora_to_gguf.py", run_name="__main__")
