"""graph.pbtxt, as OVMS, its export script and its users write it."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tokenmill import ModelLoadError
from tokenmill.compat.ovms import plugin_config
from tokenmill.compat.ovms.graph import Graph, parse_graph, write_graph
from tokenmill.compat.ovms.servable import ServerOptions, translate

SHORT = """node { calculator: "HttpLLMCalculator"
  node_options { [type.googleapis.com/mediapipe.LLMCalculatorOptions] {
    %s
} } }"""
WIRED = """# OVMS_GRAPH_QUEUE_MAX_SIZE: AUTO
output_stream: "HTTP_RESPONSE_PAYLOAD:output"  # as generated files have it
node: {
  name: 'chat', calculator: 'HttpLLMCalculator'
  input_stream: "LOOPBACK:loopback"
  input_stream_info: { tag_index: 'LOOPBACK:0', back_edge: true }
  node_options: { [type.googleapis.com / mediapipe.LLMCalculatorOptions]: { %s } }
  input_stream_handler { options { [mediapipe.SyncSetInputStreamHandlerOptions.ext] { sync_set { tag_index: "a" } } } }
}"""


@pytest.fixture
def read(tmp_path):
    for name in ("draft", "ir"):
        (tmp_path / name).mkdir()
    for name in ("pirate.safetensors", "other.safetensors", "ir/openvino_model.xml"):
        (tmp_path / name).touch()

    def read(options, shape=SHORT, model="./"):
        text = shape % f'models_path: "{model}" {options}'
        return translate(parse_graph(tmp_path / "graph.pbtxt", text), ServerOptions())

    return read


@pytest.mark.parametrize("shape", [SHORT, WIRED, WIRED.replace("\n", "\r\n")])
def test_options_reach_the_engines(read, shape, tmp_path):
    path, options, _ = read(
        """max_num_seqs:64, cache_size: 2; enable_prefix_caching:  True, dynamic_split_fuse: false device: "cpu"
        plugin_config: '{"KV_CACHE_PRECISION": "U8", "MAX_PROMPT_LEN": "100", "prompt_lookup": true}',
        tool_parser: "Hermes3", reasoning_parser: 'none', enable_tool_guided_generation: 1 best_of_limit: 4,""",
        shape,
    )
    assert path == tmp_path
    assert (options.max_num_seqs, options.kv_cache_memory_bytes, options.enable_prefix_caching) == (64, 2**31, True)
    assert (options.enable_chunked_prefill, options.max_num_batched_tokens, options.device) == (False, 256, "cpu")
    assert (options.kv_cache_dtype, options.max_prompt_len, options.best_of_limit) == ("u8", 100, 4)
    assert (options.tool_parser, options.reasoning_parser, options.enable_tool_guided_generation) == (
        "hermes3",
        "none",
        True,
    )
    assert (options.speculation.method, options.speculation.lookup_max, options.speculation.max_tokens) == (
        "ngram",
        3,
        5,
    )


def test_the_defaults_are_the_graphs_own(read):
    _, options, notices = read("plugin_config: '' cache_size: 0")
    assert (options.enable_prefix_caching, options.kv_cache_memory_bytes, options.weight_format) == (
        False,
        None,
        "stored",
    )
    assert notices == []


def test_what_only_tunes_ovms_is_named(read):
    text = """draft_models_path: "draft" draft_device: "CPU" draft_cache_size: 1 chat_template_mode: MINJA
        plugin_config: '{"NUM_STREAMS": "1"}' pipeline_type: LM max_num_batched_tokens: 9"""
    _, options, notices = read(text, WIRED)
    assert (options.speculation.model.name, options.max_num_batched_tokens) == ("draft", None)
    assert set(notices) == {"draft_cache_size", "chat_template_mode", "NUM_STREAMS", "max_num_batched_tokens"}


def test_an_ir_model_keeps_its_properties(read):
    plugin = {"ANY_PROPERTY": 1, "DEVICE_PROPERTIES": {"NPU": {"MAX_PROMPT_LEN": 2048}}}
    text = f"""device: "NPU" plugin_config: '{json.dumps(plugin)}' draft_models_path: "ir" draft_device: "CPU"
        draft_max_num_seqs: 3"""
    _, options, _ = read(text, model="ir")
    assert (options.target_device, options.plugin_config, options.max_prompt_len) == ("NPU", plugin, 2048)
    assert options.draft_options == {"target_device": "CPU", "max_num_seqs": 3}


def test_of_two_adapters_with_one_name_the_first_wins(read, tmp_path):
    _, options, _ = read(
        """lora_adapter { model_path: "pirate.safetensors" alpha: 0.5 }
        lora_adapter: [{ name: "pirate" model_path: "other.safetensors" }, { name: "b" model_path: "draft" }]"""
    )
    assert options.adapters == {"pirate": (tmp_path / "pirate.safetensors", 0.5), "b": (tmp_path / "draft", 1)}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("max_num_seq: 4", 'line 3: .*no field named "max_num_seq"'),
        ("max_num_seqs: -4", "line 3: "),
        ("max_num_seqs: 0", "max_num_seqs must be"),
        ("max_num_seqs: 1 max_num_seqs: 2", "line 3: .*max_num_seqs"),
        ("cache_size: 99999999999", "cache_size must be"),
        ("max_tokens_limit: 0", "max_tokens_limit must be"),
        ("pipeline_type: FAST", "line 3: .*FAST"),
        ("pipeline_type: OMNI", "pipeline_type must be"),
        ('draft_device: "CPU"', "draft_device is set without draft_models_path"),
        ("draft_max_num_seqs: 2", "draft_max_num_seqs is set without draft_models_path"),
        ('draft_models_path: "absent"', "draft_models_path is 'absent'"),
        ('draft_models_path: "draft" draft_device: "GPU"', "draft_device must be"),
        ('draft_models_path: "draft" draft_eagle3_mode: true', "draft_eagle3_mode is not supported"),
        ("""draft_models_path: "draft" plugin_config: '{"prompt_lookup": true}'""", "exclude each other"),
        ("plugin_config: '{'", "plugin_config is not valid JSON"),
        ("plugin_config: '[]'", "plugin_config must be a JSON object"),
        ("""plugin_config: '{"MAX_PROMPT_LEN": 1.5}'""", "MAX_PROMPT_LEN must be"),
        ("""plugin_config: '{"KV_CACHE_PRECISION": "u4"}'""", "KV_CACHE_PRECISION must be"),
        ("""plugin_config: '{"KEY_CACHE_PRECISION": "u4"}'""", "has 'KEY_CACHE_PRECISION'"),
        ('lora_adapter { name: "a" }', "model_path is missing"),
        ("cache_eviction_config { start_size: 1 }", "line 3: cache_eviction_config is not supported"),
        ("sparse_attention_config: { }", "sparse_attention_config is not supported"),
        ("\n# OVMS_GRAPH_QUEUE_MAX_SIZE: -1\n", "line 4: OVMS_GRAPH_QUEUE_MAX_SIZE must be"),
        ("\n# OVMS_GRAPH_INITIAL_QUEUE_SIZE: many\n", "line 4: OVMS_GRAPH_INITIAL_QUEUE_SIZE must be"),
    ],
)
def test_an_error_names_the_file_and_the_line_or_option(read, options, message):
    with pytest.raises(ModelLoadError, match=rf"graph\.pbtxt: .*{message}"):
        read(options)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (SHORT % "", "models_path is missing"),
        (SHORT % 'models_path: "absent"', "does not exist"),
        (SHORT.replace("HttpLLM", "Embeddings") % "", "EmbeddingsCalculator is not supported"),
        (SHORT % "" * 2, "one node"),
        ("# nothing", "one node"),
        ("node {", "line 1"),
    ],
)
def test_graphs_that_serve_no_model(tmp_path, text, message):
    with pytest.raises(ModelLoadError, match=message):
        translate(parse_graph(tmp_path / "graph.pbtxt", text), ServerOptions())


@given(st.text(), st.integers(0, 2**64 - 1), st.booleans())
def test_what_is_written_is_read_back(tmp_path_factory, text, count, flag):
    folder = tmp_path_factory.getbasetemp()
    options = {"models_path": text, "max_num_seqs": count, "dynamic_split_fuse": flag, "pipeline_type": "LM"}
    write_graph(Graph("", folder, options, {"OVMS_GRAPH_QUEUE_MAX_SIZE": "3"}))
    graph = parse_graph(folder / "graph.pbtxt", (folder / "graph.pbtxt").read_text())
    assert (graph.options, graph.notes) == (options, {"OVMS_GRAPH_QUEUE_MAX_SIZE": "3"})


@given(st.integers(0, len(WIRED)), st.integers(0, 9), st.text("{}[]<>:,'\"#\\/\n\0é-1a ", max_size=4))
def test_any_damage_is_read_or_refused(tmp_path_factory, place, cut, junk):
    text = WIRED % 'models_path: "./" pipeline_type: LM'
    try:
        path, _, _ = translate(
            parse_graph(tmp_path_factory.getbasetemp() / "g", text[:place] + junk + text[place + cut :]),
            ServerOptions(),
        )
    except ModelLoadError:
        return
    assert path.exists()


@pytest.mark.parametrize(("sockets", "gpus", "size"), [(1, 0, 1), (2, 0, 2), (2, 4, 4), (2, 1, 1)])
@pytest.mark.parametrize("kind", ["tensor", "pipeline"])
def test_a_distribution_policy_gives_a_rank_to_each_gpu_or_socket(read, monkeypatch, caplog, kind, sockets, gpus, size):
    monkeypatch.setattr(plugin_config, "count_sockets", lambda: sockets)
    monkeypatch.setattr(plugin_config, "usable_gpus", lambda _: gpus)
    _, options, notices = read(f"""plugin_config: '{{"MODEL_DISTRIBUTION_POLICY": "{kind}_parallel"}}'""")
    assert (getattr(options, f"{kind}_parallel_size"), options.num_ranks, notices) == (size, size, [])
    assert ("runs unsplit" in caplog.text) == (size == 1)
