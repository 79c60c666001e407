"""Folders of OpenVINO IR, whose weights only OpenVINO reads."""

from pathlib import Path

IR_FILES = ("openvino_model.xml", "openvino_language_model.xml")  # of a text model, and of one that also sees


def is_ir(path: Path) -> bool:
    return any((path / name).exists() for name in IR_FILES)
