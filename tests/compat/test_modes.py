"""`tokenmill ovms`, as a user of OVMS runs it."""

import json
import os
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.adapters import save_adapter
from tests.support.checkpoints import SMOL, copy, edit_json
from tests.support.commands import tokenmill
from tests.support.gguf_files import write_gguf
from tests.support.mock_hub import REPO, MockHub
from tests.support.serving import answer, events, refusal, text_of
from tokenmill import LLM, SamplingParams
from tokenmill.cli.main import main
from tokenmill.compat.ovms.server_config import add_model, read_config

HELLO = [{"role": "user", "content": "Describe a lighthouse."}]


@pytest.fixture
def hub(folder, tmp_path):
    write_gguf(folder, folder / "tiny-F32.gguf")
    hub = MockHub(folder)
    hub.env = {"HF_ENDPOINT": hub.url, "HF_HOME": str(tmp_path / "home"), "HF_TOKEN": ""}
    hub.env |= {"OVMS_MODEL_REPOSITORY_PATH": str(tmp_path / "models")}
    yield hub
    hub.stop()


def run(capsys, *arguments):
    try:
        code = main(["ovms", *map(str, arguments)])
    except SystemExit as exit:
        code = exit.code
    return code, *capsys.readouterr()


def test_a_real_model_is_pulled_and_then_served(ovms, tmp_path):
    folder = tmp_path / "models" / SMOL
    done = tokenmill(
        *("ovms", "--pull", "--source_model", SMOL, "--model_repository_path", tmp_path / "models"),
        *("--task", "text_generation", "--max_num_seqs", "64", "--kv_cache_precision", "u8"),
    )
    assert done.stdout == f"Model: {SMOL} downloaded to: {folder}\nGraph: graph.pbtxt created in: {folder}\n"
    server = ovms("--model_name", "chat", "--model_path", folder)
    with LLM(SMOL, weight_format="int8", kv_cache_dtype="u8") as llm:
        [expected] = llm.chat(HELLO, SamplingParams(seed=1, top_k=40, max_tokens=30))[0].outputs
    fields = {"model": "chat", "messages": HELLO, "seed": 1, "max_tokens": 30}
    message = server.sdk.chat.completions.create(**fields).choices[0].message
    assert (message.content, message.tool_calls) == (expected.text, [])
    stream = server.sdk.chat.completions.create(**fields, stream=True)
    assert "".join(chunk.choices[0].delta.content for chunk in stream) == expected.text
    assert [(entry.id, entry.owned_by) for entry in server.sdk.models.list()] == [("chat", "OVMS")]
    assert refusal(server.http.get("/metrics"))["code"] == "metrics_disabled"


def test_a_pulled_graph_sets_what_the_flags_said(ovms, hub, tmp_path, folder):
    flags = ["--max_num_seqs", "2", "--max_prompt_len", "50", "--enable_prefix_caching", "false", "--cache_size", "1"]
    flags += ["--kv_cache_precision", "u8", "--weight-format", "int4", "--draft_source_model", REPO]
    flags += ["--tool_parser", "none", "--graph_queue_max_size", "4", "--metrics_enable"]
    server = ovms("--source_model", REPO, *flags, env=os.environ | hub.env)
    assert (tmp_path / "models" / REPO / "test-tiny" / "model.safetensors").is_file()
    assert "no effect here: OVMS_GRAPH_QUEUE_MAX_SIZE" in server.log.read_text()

    with LLM(folder, weight_format="int4", kv_cache_dtype="u8") as llm:
        [expected] = llm.generate(
            {"prompt_token_ids": [5] * 50}, SamplingParams(temperature=0, max_tokens=40, logprobs=0)
        )
    for _ in range(2):
        body = answer(server.complete([5] * 50, model=REPO, max_tokens=40, logprobs=0))
        assert sum(body["choices"][0]["logprobs"]["token_logprobs"]) == expected.outputs[0].cumulative_logprob
        assert body["usage"]["prompt_tokens_details"]["cached_tokens"] == 0
    assert "max_prompt_len is 50" in refusal(server.complete([5] * 51))["message"]
    tools = [{"type": "function", "function": {"name": "f"}}]
    assert "tool parser is none" in refusal(server.chat("Hi", tools=tools, tool_choice="required"))["message"]
    assert server.metric("vllm:spec_decode_num_draft_tokens_total") > 0
    order = [
        event["choices"][0]["index"]
        for event in events(
            server.complete("Hi", n=3, max_tokens=9, stream=True, ignore_eos=True, num_assistant_tokens=0)
        )
    ]
    assert order == [0, 1] * 9 + [2] * 9
    assert answer(server.http.get("/server_info"))[REPO]["kv_cache_memory_bytes"] == 2**30
    assert (server.metric("ovms_requests_accepted"), server.metric("ovms_graph_error")) == (5, 2)


def test_pulling_again_only_rewrites_the_graph(hub, tmp_path):
    graph = tmp_path / "models" / REPO / "graph.pbtxt"
    pull = ["ovms", "--pull", "--source_model", REPO, "--gguf_filename", "tiny-F32.gguf"]
    assert tokenmill(*pull, "--max_num_seqs", "0", env=hub.env).returncode == 1
    assert not graph.parent.exists()
    assert tokenmill(*pull, env=hub.env).returncode == 0
    requests = len(hub.paths)
    assert tokenmill(*pull, "--max_num_seqs", "7", env=hub.env).returncode == 0
    assert len(hub.paths) == requests
    assert 'models_path: "./tiny-F32.gguf"' in graph.read_text()
    assert "max_num_seqs: 7" in graph.read_text()
    assert tokenmill("ovms", "--list_models", env=hub.env).stdout.splitlines()[2:] == [REPO]


def test_a_graphs_limits_and_adapters(ovms, folder, tmp_path):
    save_adapter(folder, folder / "pirate")
    edit_json(folder / "generation_config.json", do_sample=False)
    (folder / "1").mkdir()
    (folder / "1/graph.pbtxt").write_text(
        '\ufeffnode { calculator: "HttpLLMCalculator" node_options { [type.googleapis.com / '
        'mediapipe.LLMCalculatorOptions] { models_path: ".." max_tokens_limit: 20 best_of_limit: 3 '
        'dynamic_split_fuse: false lora_adapter { model_path: "../pirate" alpha: 0.5 } } } }'
    )
    (tmp_path / "key").write_text("secret\r\n")
    flags = ["--api_key_file", tmp_path / "key", "--verbose_response", "--log_path", tmp_path / "own.log"]
    server = ovms("--model_name", "m", "--model_path", folder, *flags, key="secret")
    with LLM(folder, lora_modules={"own": {"path": folder / "pirate", "alpha": 0.5}}) as llm:
        [result] = llm.generate("Hi", SamplingParams(seed=1, temperature=1, top_k=40, max_tokens=20), lora="own")
    body = answer(server.http.post("/v3/v1/completions", json={"prompt": "Hi", "seed": 1, "lora_adapter": "pirate"}))
    assert body["choices"][0]["text"] == body["__verbose"]["content"] == result.outputs[0].text
    for prompt, fields in (("Hi", {"max_tokens": 21}), ("Hi", {"best_of": 4}), ([5] * 257, {})):
        refusal(server.complete(prompt, **fields))
    assert text_of(server.complete("Hi", best_of=3))
    assert events(server.complete("Hi", stream=True))[0]["object"] == "text_completion.chunk"
    unkeyed = {"authorization": ""}
    paths = ("/v2/health/live", "/v2/models/m/ready", "/v1/config", "/v3/models")
    assert [server.http.get(path, headers=unkeyed).status_code for path in paths] == [200, 200, 401, 401]
    assert " INFO serving m" in (tmp_path / "own.log").read_text()
    server.process.terminate()
    assert server.process.wait(30) == 0


def test_task_flags_set_the_graph_aside(ovms, folder):
    (folder / "graph.pbtxt").write_text("damaged")
    server = ovms("--model_name", "m", "--model_path", folder, "--max_prompt_len", "3", "--target_device", "CPU")
    refusal(server.complete([5] * 4))
    assert (folder / "graph.pbtxt").read_text() == "damaged"
    address = ["--rest_port", server.http.base_url.port, "--rest_bind_address", "127.0.0.1"]
    server.process.terminate()
    server.process.wait(30)
    failed = tokenmill("ovms", "--model_name", "m", "--model_path", folder, *address)
    assert failed.returncode == 1
    assert "graph.pbtxt: line 1" in failed.stderr


def test_configuring_listing_and_editing_a_config(tiny, tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    copy(tiny, tmp_path / "models/org/a")
    assert run(capsys, "--configure", "--model_path", "models/org/a")[:2] == (
        0,
        "Graph: graph.pbtxt created in: models/org/a\n",
    )
    copy(tmp_path / "models/org/a", tmp_path / "models/.partial")
    (tmp_path / "models/loop").symlink_to(".")
    assert run(capsys, "--list_models", "--model_repository_path", "models")[1].splitlines()[2:] == ["org/a"]

    add = ["--add_to_config", "--model_name", "org/a", "--model_repository_path", "models"]
    assert run(capsys, *add)[:2] == (0, "Config updated: models/config.json\n")
    config = tmp_path / "models/config.json"
    assert json.loads(config.read_text()) == {
        "model_config_list": [{"config": {"name": "org/a", "base_path": "org/a"}}]
    }
    remove = ["--remove_from_config", "--model_name", "org/a", "--config_path"]
    assert [
        run(capsys, *arguments)[0] for arguments in (add, [*remove, config], [*remove, config], [*remove, "absent"])
    ] == [
        1,
        0,
        1,
        1,
    ]
    assert read_config(config).entries == []


def test_edits_of_a_config_at_once_all_hold(tmp_path):
    with ThreadPoolExecutor(8) as threads:
        list(threads.map(lambda name: add_model(tmp_path / "config.json", str(name), tmp_path), range(24)))
    assert len(read_config(tmp_path / "config.json").entries) == 24
    assert [path.name for path in tmp_path.iterdir()] == ["config.json"]


SERVE = "--rest_port 1 --model_name m --model_path m"
PULL = "--pull --model_repository_path r --source_model"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--rest_port 1", "--model_path with"),
        ("--model_name m --model_path m", "--rest_port is required"),
        ("--port 9 --model_name m --model_path m", "gRPC is not supported"),
        ("--rest_port 1 --model_path m", "--model_name is required"),
        (f"{SERVE} --port 1", "differ from --port"),
        (f"{SERVE} --config_path c", "--model_name cannot be used with --config_path"),
        (f"{SERVE} --max_num_seqs many", "--max_num_seqs"),
        (f"{SERVE} --enable_prefix_caching maybe", "--enable_prefix_caching"),
        (f"{SERVE} --task image_generation", "--task"),
        (f"{SERVE} --graph_initial_queue_size 0", "--graph_initial_queue_size"),
        (f"{SERVE} --nireq 2", "--nireq is not supported"),
        (f"{SERVE} --rest_por 2", "--rest_por"),
        (f"{SERVE} --plugin_config {{", "--plugin_config is not valid JSON"),
        (f'{SERVE} --max_prompt_len 2 --plugin_config {{"MAX_PROMPT_LEN":2}}', "--max_prompt_len is also set"),
        ("--configure --model_path m --model_name m", "--model_name cannot be used with --configure"),
        ("--pull --source_model a/b", "--model_repository_path is required"),
        (f"{PULL} a/b --configure", "--configure cannot be used with --pull"),
        (f"{PULL} ../b", "--source_model"),
        (f"{PULL} OpenVINO/b --weight-format int4", "--weight-format does not apply"),
        (f"{PULL} a/b --extra_quantization_params=--sym", "--extra_quantization_params is not supported"),
    ],
)
def test_a_usage_error_exits_with_64(arguments, message, capsys):
    code, _, error = run(capsys, *arguments.split())
    assert (code, error.count("\n")) == (64, 1)
    assert message in error


@pytest.mark.parametrize("arguments", [[], ["--help"], ["--version"]])
def test_help_exits_with_0(arguments, capsys):
    code, output, _ = run(capsys, *arguments)
    assert (code, "tokenmill" in output) == (0, True)
