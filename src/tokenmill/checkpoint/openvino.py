"""Recognizes and checks folders of OpenVINO IR, whose weights only OpenVINO reads."""

import re
from pathlib import Path

from tokenmill.checkpoint.files import ModelFile, read_text
from tokenmill.checkpoint.tokenizer.reading import VOCABULARY_FILES
from tokenmill.errors import ModelLoadError

# A text model has the first, and a vision model the second.
IR_FILES = ("openvino_model.xml", "openvino_language_model.xml")
_VISION_PARTS = (IR_FILES[1], "openvino_text_embeddings_model.xml", "openvino_vision_embeddings_model.xml")
_TOKENIZER_PARTS = ("openvino_tokenizer.xml", "openvino_detokenizer.xml")  # a vision pipeline takes only text
_OUTPUT_NAME = re.compile(r'(?:names="|,)(logits|last_hidden_state|token_embeddings)[",]')


def is_ir(path: Path) -> bool:
    return any((path / name).exists() for name in IR_FILES)


def ir_files(folder: Path) -> list[Path]:
    return [path for path in folder.glob("openvino_*") if path.suffix in (".xml", ".bin")]


def has_vision(folder: Path) -> bool:
    return (folder / IR_FILES[1]).exists()


def has_bidirectional_images(folder: Path) -> bool:
    """Tells whether image tokens attend bidirectionally, which shows in the graph taking token_type_ids."""
    return 'name="token_type_ids"' in read_text(folder / IR_FILES[1])


def gives_hidden_states(folder: Path) -> bool:
    """Tells whether the graph was exported for embeddings, which shows in the names of its outputs."""
    names = set() if has_vision(folder) else set(_OUTPUT_NAME.findall(read_text(folder / IR_FILES[0])))
    return bool(names) and "logits" not in names


def export_command(model: str = "MODEL") -> str:
    return f"optimum-cli export openvino --model {model} --task text-generation-with-past FOLDER"


def check_ir(folder: Path) -> None:
    for name in (*_VISION_PARTS, *_TOKENIZER_PARTS) if has_vision(folder) else IR_FILES[:1]:
        for path in (folder / name, (folder / name).with_suffix(".bin")):
            ModelFile(path)  # OpenVINO's own errors would not name a missing file or a Git LFS pointer
    if not any((folder / name).exists() for name in VOCABULARY_FILES):
        raise ModelLoadError(
            f"{folder} has no tokenizer.json, and openvino_tokenizer.xml cannot stand in for it; "
            "copy it from the model that was exported"
        )


def read_linear_shapes(folder: Path) -> dict[str, tuple[int, int]]:
    """Returns the numbers of outputs and inputs of each MatMul, by its name in the graph."""
    from xml.etree import ElementTree  # importing it would slow every other start

    def width(layer: ElementTree.Element, side: str) -> int:
        size = layer.findtext(f"{side}/port[1]/dim[last()]", "")
        return int(size) if size.isdecimal() else -1

    graph = folder / IR_FILES[0]
    try:
        products = ElementTree.fromstring(read_text(graph)).iterfind("layers/layer[@type='MatMul']")
        return {layer.get("name", ""): (width(layer, "output"), width(layer, "input")) for layer in products}
    except (ElementTree.ParseError, ValueError) as error:
        raise ModelLoadError(f"{graph} is damaged ({error}); export or download it again") from None
