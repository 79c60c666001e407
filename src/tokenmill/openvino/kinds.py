"""Refuses options that belong to another kind of model than the one given."""

from tokenmill.checkpoint.checkpoint import Checkpoint
from tokenmill.checkpoint.openvino import export_command, has_vision
from tokenmill.errors import InvalidInputError, ModelLoadError
from tokenmill.options import Options


def check_kind(checkpoint: Checkpoint, options: Options) -> None:
    if checkpoint.ir_folder:
        for name in ("tensor_parallel_size", "pipeline_parallel_size", "ray_address"):
            if getattr(options, name) != getattr(Options, name):
                fix = "give safetensors or GGUF, or set MODEL_DISTRIBUTION_POLICY in `plugin_config`"
                raise InvalidInputError(name, "is not for OpenVINO IR", f"{fix}")
        return
    if options.target_device not in (None, "", "CPU"):
        source = checkpoint.name if ".gguf" not in checkpoint.name.lower() and ":" not in checkpoint.name else "MODEL"
        raise InvalidInputError(
            "target_device",
            f"is {options.target_device}, which runs only OpenVINO IR",
            f"make that from safetensors with `{export_command(source)}`",
        )
    if options.target_device and options.device == "cuda":
        raise InvalidInputError("target_device", "is CPU, and `device` is cuda", "give one")
    for name in ("plugin_config", "draft_options"):
        if getattr(options, name):
            raise InvalidInputError(name, f"is for OpenVINO IR, which {checkpoint.name} is not", "leave it out")


def check_draft_kind(checkpoint: Checkpoint, draft: Checkpoint) -> None:
    if draft.ir_folder and has_vision(draft.ir_folder):
        raise ModelLoadError(f"the draft {draft.name} is a vision model's IR, which cannot draft; give a text model")
    if checkpoint.ir_folder and not draft.ir_folder:
        raise ModelLoadError(
            f"{checkpoint.name} is OpenVINO IR and its draft {draft.name} is not; "
            f"export the draft with `{export_command()}`"
        )
    if draft.ir_folder and not checkpoint.ir_folder:
        raise ModelLoadError(
            f"the draft {draft.name} is OpenVINO IR and {checkpoint.name} is not; "
            f"give the draft as safetensors or GGUF, or export the model with `{export_command()}`"
        )
