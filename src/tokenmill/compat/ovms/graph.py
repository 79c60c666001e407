"""Reads and writes graph.pbtxt."""

import re
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

from google.protobuf import text_format

from tokenmill import validation
from tokenmill.checkpoint.config import Config
from tokenmill.compat.ovms.files import write_atomically
from tokenmill.compat.ovms.schema import POOL, new_message
from tokenmill.errors import ModelLoadError
from tokenmill.options import WEIGHT_FORMATS

GRAPH_FILE = "graph.pbtxt"
# Settings that are written as comments. OVMS ignores the last, since it converts weights as it pulls them.
QUEUE_MAX_SIZE, INITIAL_QUEUE_SIZE = "OVMS_GRAPH_QUEUE_MAX_SIZE", "OVMS_GRAPH_INITIAL_QUEUE_SIZE"
WEIGHT_FORMAT = "TOKENMILL_WEIGHT_FORMAT"
_NOTES = (QUEUE_MAX_SIZE, INITIAL_QUEUE_SIZE, WEIGHT_FORMAT)
_NOTE = re.compile(rf"\s*#\s*({'|'.join(_NOTES)})\s*:(.*)", re.IGNORECASE)
_NAMED_CALCULATOR = re.compile(r"""^[^#\n]*?\bcalculator\s{0,9}:\s{0,99}["'](\w+)""", re.MULTILINE)
_NOT_BUILT = re.compile(r"[^#]*?\b(cache_eviction_config|sparse_attention_config)\b")
GENERATION, EMBEDDINGS, RERANK = "text_generation", "embeddings", "rerank"


class Task(NamedTuple):
    """Names the parts of a graph for one of OVMS's tasks."""

    ours: str
    node: str
    calculator: str
    options: str


TASKS = {
    GENERATION: Task("generate", "LLMExecutor", "HttpLLMCalculator", "LLMCalculatorOptions"),
    EMBEDDINGS: Task("embed", "EmbeddingsExecutor", "EmbeddingsCalculatorOV", "EmbeddingsCalculatorOVOptions"),
    RERANK: Task("score", "RerankExecutor", "RerankCalculatorOV", "RerankCalculatorOVOptions"),
}
_TASK_OF_CALCULATOR = {task.calculator: name for name, task in TASKS.items()}


@dataclass(frozen=True)
class Graph:
    source: str  # for messages
    folder: Path  # its paths are relative to this
    options: dict[str, Any]  # it has only the options that are set
    notes: dict[str, str] = field(default_factory=dict)
    task: str | None = None  # None leaves it to the model, and then the options are those of text generation
    model_name: str | None = None  # a Hub id or a local model's name, which stands in for models_path

    def fail(self, problem: str) -> NoReturn:
        raise ModelLoadError(f"{self.source}: {problem}") from None


def find_graph(folder: Path) -> Path | None:
    return next((path for path in (folder / GRAPH_FILE, folder / "1" / GRAPH_FILE) if path.is_file()), None)


def parse_graph(path: Path, text: str) -> Graph:
    graph, message = Graph(str(path), path.parent, {}), new_message("Graph")
    for number, line in enumerate(text.splitlines(), 1):
        if note := _NOTE.fullmatch(line):
            name = note[1].upper()
            with Config(f"{path}: line {number}", {}).blamed():
                graph.notes[name] = _note_value(name, note[2].strip())
    if others := [name for name in _NAMED_CALCULATOR.findall(text) if name not in _TASK_OF_CALCULATOR]:
        graph.fail(f"the calculator {others[0]} is not supported; use one of {', '.join(_TASK_OF_CALCULATOR)}")
    try:
        text_format.Parse(text, message, descriptor_pool=POOL)
    except text_format.ParseError as error:
        graph.fail(_explain(error, text))
    calculator = message.node[0].calculator if message.node else ""
    name = _TASK_OF_CALCULATOR.get(calculator, GENERATION)
    task, options = TASKS[name], new_message(TASKS[name].options)
    packed = [packed_options for node in message.node for packed_options in node.node_options]
    if not (len(message.node) == len(packed) == 1 and calculator == task.calculator and packed[0].Unpack(options)):
        graph.fail(f"it must have one node, with the calculator {task.calculator} and mediapipe.{task.options}")
    return replace(graph, options=_as_dict(options), task=name)


def write_graph(graph: Graph) -> None:
    """Writes graph.pbtxt, including the stream connections that only OVMS itself needs."""
    name = graph.task or GENERATION
    task, prefix = TASKS[name], "HTTP_" if name == GENERATION else ""
    streams = {
        "input_stream": [f"{prefix}REQUEST_PAYLOAD:input"],
        "output_stream": [f"{prefix}RESPONSE_PAYLOAD:output"],
    }
    message = new_message("Graph", **streams)
    node = message.node.add(name=task.node, calculator=task.calculator, **streams)
    if name == GENERATION:
        _add_loopback(node)
        node.input_side_packet.extend(["LLM_NODE_RESOURCES:llm", "LLM_NODE_EXECUTION_CONTEXTS:llm_ctx"])
    else:
        node.input_side_packet.append(f"{name.upper()}_NODE_RESOURCES:{name}_servable")
    node.node_options.add().Pack(new_message(task.options, **graph.options))
    notes = "".join(f"# {name}: {value}\n" for name, value in graph.notes.items())
    write_atomically(graph.folder / GRAPH_FILE, notes + text_format.MessageToString(message, descriptor_pool=POOL))


def _add_loopback(node: Any) -> None:
    for streams in (node.input_stream, node.output_stream):
        streams.insert(0, "LOOPBACK:loopback")
    node.input_stream_info.add(tag_index="LOOPBACK:0", back_edge=True)
    node.input_stream_handler.input_stream_handler = "SyncSetInputStreamHandler"
    extension = POOL.FindExtensionByName("mediapipe.SyncSetInputStreamHandlerOptions.ext")
    node.input_stream_handler.options.Extensions[extension].sync_set.add(tag_index=["LOOPBACK:0"])


def _as_dict(message: Any) -> dict[str, Any]:
    values = {}
    for descriptor, value in message.ListFields():
        if descriptor.enum_type:
            value = descriptor.enum_type.values_by_number[value].name
        values[descriptor.name] = [*map(_as_dict, value)] if descriptor.message_type else value
    return values


def _note_value(name: str, text: str) -> str:
    if name == WEIGHT_FORMAT:
        return validation.one_of(name, text.lower(), WEIGHT_FORMATS)
    if not re.fullmatch(r"\d{1,9}|AUTO", text.upper()) and (name, text) != (INITIAL_QUEUE_SIZE, "-1"):
        validation.refuse(name, "a count or AUTO", text)
    return text.upper()


def _explain(error: text_format.ParseError, text: str) -> str:
    number = error.GetLine()
    if number and (option := _NOT_BUILT.match(text.split("\n")[number - 1])):
        return f"line {number}: {option[1]} is not supported, and would change answers; remove it"
    problem = re.sub(r"^(\d+):\d+ : ", r"line \1: ", str(error))[:300]
    return f"{problem.rstrip('.')}; mend it"
