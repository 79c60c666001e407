"""Describes the protobuf messages of a graph.

Only the text format is used, so field numbers do not matter.
"""

from collections.abc import Mapping
from typing import Any

from google.protobuf import any_pb2, descriptor_pb2, descriptor_pool, message_factory

from tokenmill.checkpoint.protobuf import describe_field

_ENUMS = {
    "PipelineType": "LM VLM LM_CB VLM_CB AUTO OMNI",
    "ChatTemplateMode": "MINJA JINJA",
    "Pooling": "CLS LAST MEAN",
}
# For each message, its fields' names by their type. A star marks repeated ones.
_MESSAGES: dict[str, Mapping[str, str]] = {
    "Graph": {
        "*string": "input_stream output_stream input_side_packet",
        "int64": "num_threads max_queue_size",
        "*Node": "node",
    },
    "Node": {
        "string": "name calculator",
        "*string": "input_stream input_side_packet output_stream output_side_packet",
        "int64": "max_in_flight",
        "*StreamInfo": "input_stream_info",
        "*.google.protobuf.Any": "node_options",
        "Handler": "input_stream_handler",
    },
    "StreamInfo": {"string": "tag_index", "bool": "back_edge"},
    "Handler": {"string": "input_stream_handler", "HandlerOptions": "options"},
    "HandlerOptions": {},
    "SyncSetInputStreamHandlerOptions": {"*SyncSet": "sync_set"},
    "SyncSet": {"*string": "tag_index"},
    "LLMCalculatorOptions": {
        "string": "models_path device plugin_config tool_parser reasoning_parser draft_models_path draft_device",
        "PipelineType": "pipeline_type",
        "ChatTemplateMode": "chat_template_mode",
        "uint64": "max_num_seqs max_num_batched_tokens cache_size best_of_limit max_tokens_limit "
        "cache_interval_multiplier draft_max_num_seqs draft_max_num_batched_tokens draft_cache_size draft_block_size",
        "bool": "enable_prefix_caching dynamic_split_fuse enable_tool_guided_generation draft_dynamic_split_fuse "
        "draft_eagle3_mode",
        "*LoraAdapter": "lora_adapter",
    },
    "LoraAdapter": {"string": "name model_path", "double": "alpha"},
    "EmbeddingsCalculatorOVOptions": {
        "string": "models_path target_device plugin_config",
        "bool": "normalize_embeddings truncate",
        "Pooling": "pooling",
    },
    "RerankCalculatorOVOptions": {
        "string": "models_path target_device plugin_config",
        "uint64": "max_allowed_chunks max_position_embeddings",
    },
}


def _describe() -> descriptor_pb2.FileDescriptorProto:
    file = descriptor_pb2.FileDescriptorProto(name="graph", package="mediapipe", dependency=[any_pb2.DESCRIPTOR.name])
    for name, values in _ENUMS.items():
        file.enum_type.add(name=name, value=[{"name": value, "number": i} for i, value in enumerate(values.split())])
    messages = {name: file.message_type.add(name=name) for name in _MESSAGES}
    for name, message in messages.items():
        fields = ((field, type_name) for type_name, names in _MESSAGES[name].items() for field in names.split())
        for number, (field, type_name) in enumerate(fields, 1):
            message.field.append(describe_field(field, number, type_name))
    messages["HandlerOptions"].extension_range.add(start=1, end=2)
    extension = describe_field("ext", 1, "SyncSetInputStreamHandlerOptions", extendee="HandlerOptions")
    messages["SyncSetInputStreamHandlerOptions"].extension.append(extension)
    return file


POOL = descriptor_pool.DescriptorPool()
POOL.AddSerializedFile(any_pb2.DESCRIPTOR.serialized_pb)
POOL.Add(_describe())


def new_message(name: str, **fields: object) -> Any:
    return message_factory.GetMessageClass(POOL.FindMessageTypeByName(f"mediapipe.{name}"))(**fields)
