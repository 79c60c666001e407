"""Refuses the options that OpenVINO cannot follow with any pipeline."""

from tokenmill.errors import InvalidInputError
from tokenmill.openvino.settings import is_on, target_device
from tokenmill.options import Options


def refuse_unsupported(options: Options) -> None:
    if options.device == "cuda":
        raise InvalidInputError("device", "is cuda, which cannot run OpenVINO IR", "leave it out, or use safetensors")
    if options.device == "cpu" and not is_on(options, "CPU"):
        raise InvalidInputError("device", f"is cpu, and `target_device` is {target_device(options)}", "give one")
    if options.weight_format != "stored":
        raise InvalidInputError("weight_format", "is fixed when IR is exported", "give it to optimum-cli instead")
    if options.gpu_memory_utilization is not None:
        raise InvalidInputError(
            "gpu_memory_utilization", "is not supported with OpenVINO IR", "use `kv_cache_memory_bytes`"
        )
    speculation = options.speculation
    if speculation and speculation.method == "mtp":
        raise InvalidInputError("speculative_config", "has mtp, which OpenVINO IR lacks", "use ngram or draft_model")
    if speculation and speculation.weight_format not in (None, "stored"):
        raise InvalidInputError("speculative_config", "has weight_format, which is fixed in IR", "leave it out")
    if options.draft_options and not (speculation and speculation.method == "draft_model"):
        raise InvalidInputError("draft_options", "needs a draft model", "give `draft_source_model`, or leave it out")


def refuse_unsupported_with_vision(options: Options) -> None:
    asked = {
        "lora_modules": options.adapters,
        "draft_source_model": options.draft_source_model,
        "speculative_config": options.speculation,
        "mm_processor_kwargs": options.mm_processor_kwargs,
    }
    for name in filter(asked.get, asked):
        raise InvalidInputError(name, "is not supported with a vision model's IR", "leave it out, or use safetensors")
    if (options.plugin_config or {}).get("prompt_lookup"):
        raise InvalidInputError("plugin_config", "has prompt_lookup, which a vision model's IR lacks", "leave it out")
