"""Runs one engine for pooling.py. It prints its settings, and then times each line of JSON that it reads."""

import http.client
import json
import os
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path

import numpy as np

ONNX_MODEL = "Xenova/all-MiniLM-L6-v2"
BATCH_SIZES = (1, 4, 16, 32)
THREADS = len(os.sched_getaffinity(0))
INPUTS = ("input_ids", "attention_mask", "token_type_ids")

Settings = dict[str, Callable[[list[str]], np.ndarray]]
cleanup = ExitStack()


def tokenmill(folder: Path, weight_format: str) -> Settings:
    from tokenmill import LLM

    llm = cleanup.enter_context(LLM(folder, weight_format=weight_format))
    return {"default": lambda texts: [result.outputs.embedding for result in llm.embed(texts)]}


def sentence_transformers(folder: Path) -> Settings:
    from sentence_transformers import SentenceTransformer

    model = SentenceTransformer(str(folder), device="cpu")
    return {f"batch {size}": partial(model.encode, batch_size=size) for size in BATCH_SIZES}


def batched(folder: Path, label: str, run: Callable[[list[dict]], list[np.ndarray]]) -> Settings:
    """Puts tokenizing, mean pooling and normalizing around a runtime, which gets padded batches."""
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.no_truncation()
    tokenizer.enable_padding()

    def embed(size: int, texts: list[str]) -> np.ndarray:
        batches = []
        for start in range(0, len(texts), size):
            encodings = tokenizer.encode_batch_fast(texts[start : start + size])
            columns = zip(*((each.ids, each.attention_mask, each.type_ids) for each in encodings), strict=True)
            batches.append(dict(zip(INPUTS, map(np.array, columns), strict=True)))
        masks = [batch["attention_mask"].astype(np.float32) for batch in batches]
        sums = np.vstack([np.einsum("bt,btd->bd", *pair) for pair in zip(masks, run(batches), strict=True)])
        return sums / np.linalg.norm(sums, axis=1, keepdims=True)

    return {f"{label}, batch {size}": partial(embed, size) for size in BATCH_SIZES}


def onnxruntime(folder: Path) -> Settings:
    import onnxruntime
    from huggingface_hub import hf_hub_download
    from onnxruntime.transformers.optimizer import optimize_model

    published = hf_hub_download(ONNX_MODEL, "onnx/model.onnx")
    fused = optimize_model(published, "bert").model.SerializeToString()
    options, settings = onnxruntime.SessionOptions(), {}
    options.intra_op_num_threads = THREADS
    for label, model in (("as published", published), ("fused", fused)):
        run = partial(onnxruntime.InferenceSession(model, options).run, None)
        settings |= batched(folder, label, lambda batches, run=run: [run(batch)[0] for batch in batches])
    return settings


def openvino(folder: Path) -> Settings:
    sys.modules["openvino_telemetry"] = None
    import openvino
    import torch
    import transformers

    example = {name: torch.ones((2, 8), dtype=torch.int64) for name in INPUTS}
    example["attention_mask"][0, -1] = 0  # or the mask is traced away
    model = openvino.convert_model(transformers.AutoModel.from_pretrained(folder), example_input=example)

    def run(queue, batches: list[dict]) -> list[np.ndarray]:
        results = [None] * len(batches)
        queue.set_callback(lambda request, index: results.__setitem__(index, request.get_output_tensor(0).data.copy()))
        for index, batch in enumerate(batches):
            queue.start_async(list(batch.values()), index)
        queue.wait_all()
        return results

    settings = {}
    for streams in dict.fromkeys((1, THREADS)):
        properties = {"NUM_STREAMS": streams, "INFERENCE_PRECISION_HINT": "f32"}
        compiled = openvino.compile_model(model, "CPU", properties)
        direct = partial(lambda compiled, batches: [compiled(list(batch.values()))[0] for batch in batches], compiled)
        queued = partial(run, openvino.AsyncInferQueue(compiled))
        settings |= batched(folder, f"{streams} streams", direct if streams == 1 else queued)
    return settings


def llama_cpp(folder: Path, peers: Path) -> Settings:
    model = Path(cleanup.enter_context(tempfile.TemporaryDirectory()), "q8_0.gguf")
    converter = peers / "source/vendor/llama.cpp/convert_hf_to_gguf.py"
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    subprocess.run([sys.executable, converter, folder, "--outtype", "q8_0", "--outfile", model], check=True, **quiet)

    def embed(port: int, texts: list[str]) -> list[list[float]]:
        connection = http.client.HTTPConnection("127.0.0.1", port)
        connection.request("POST", "/v1/embeddings", json.dumps({"input": texts}))
        return [item["embedding"] for item in json.load(connection.getresponse())["data"]]

    settings = {}
    for slots, flash in ((1, "off"), (1, "on"), (4, "off"), (4, "on")):
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        flags = f"--embeddings --host 127.0.0.1 --port {port} -t {THREADS} -np {slots} -c {512 * slots} -fa {flash}"
        server = subprocess.Popen([peers / "build/bin/llama-server", "-m", model, *flags.split()], **quiet)
        cleanup.callback(server.kill)
        while server.poll() is None:
            with suppress(OSError, KeyError):
                embed(port, ["ready"])
                break
            time.sleep(0.1)
        settings[f"{slots} slots, flash attention {flash}"] = partial(embed, port)
    return settings


def main(name: str, folder: Path, peers: Path) -> None:
    answers, sys.stdout = sys.stdout, sys.stderr
    settings = {
        "tokenmill-stored": partial(tokenmill, weight_format="stored"),
        "tokenmill-int8": partial(tokenmill, weight_format="int8"),
        "sentence-transformers": sentence_transformers,
        "onnxruntime": onnxruntime,
        "openvino": openvino,
        "llama.cpp": partial(llama_cpp, peers=peers),
    }[name](folder)
    for embed in settings.values():
        embed(["warm up"] * 4)
    print(json.dumps(list(settings)), file=answers, flush=True)
    for setting, texts, runs in map(json.loads, sys.stdin):
        times = []
        for _ in range(runs):
            start = time.perf_counter()
            vectors = settings[setting](texts)
            times.append(time.perf_counter() - start)
        print(json.dumps([statistics.median(times), list(map(float, vectors[0]))]), file=answers, flush=True)


if __name__ == "__main__":
    with cleanup:
        main(sys.argv[1], Path(sys.argv[2]), Path(sys.argv[3]))
