"""Folders of OpenVINO IR, whose weights only OpenVINO reads."""

from pathlib import Path
from xml.etree import ElementTree

from tokenmill.checkpoint.files import map_file, read_text
from tokenmill.errors import ModelLoadError

IR_FILES = ("openvino_model.xml", "openvino_language_model.xml")  # of a text model, and of one that also sees


def is_ir(path: Path) -> bool:
    return any((path / name).exists() for name in IR_FILES)


def export_command(model: str = "MODEL") -> str:
    return f"optimum-cli export openvino --model {model} --task text-generation-with-past FOLDER"


def check_ir(folder: Path) -> None:
    graph = folder / IR_FILES[0]
    if not graph.exists():
        raise ModelLoadError(
            f"{folder} is a vision model's OpenVINO IR, which is not supported in this version; "
            "give the safetensors that it was exported from"
        )
    for path in (graph, graph.with_suffix(".bin")):
        map_file(path).close()  # OpenVINO's own errors would not name a missing file or a Git LFS pointer
    if not (folder / "tokenizer.json").exists():
        raise ModelLoadError(
            f"{folder} has no tokenizer.json, and openvino_tokenizer.xml cannot stand in for it; "
            "copy it from the model that was exported"
        )


def read_linear_shapes(folder: Path) -> dict[str, tuple[int, int]]:
    """The outputs and inputs of each matrix product, by its name in the graph."""
    graph = folder / IR_FILES[0]
    try:
        products = ElementTree.fromstring(read_text(graph)).iterfind("layers/layer[@type='MatMul']")
        return {layer.get("name", ""): (_width(layer, "output"), _width(layer, "input")) for layer in products}
    except (ElementTree.ParseError, ValueError) as error:
        raise ModelLoadError(f"{graph} is damaged ({error}); export or download it again") from None


def _width(layer: ElementTree.Element, side: str) -> int:
    size = layer.findtext(f"{side}/port[1]/dim[last()]", "")
    return int(size) if size.isdecimal() else -1
