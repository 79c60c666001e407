"""Defines a model that has been found on disk."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from tokenmill.checkpoint.files import file_identity


@dataclass(frozen=True)
class LocalModel:
    """Names a model and says where it lies. It can be given wherever a model's path can."""

    name: str
    path: Path  # a folder, or the first GGUF file
    source: Literal["hub", "folder", "ollama"] = "folder"
    files: tuple[Path, ...] = ()  # only a model from a listing knows the files that it needs
    container: Path | None = None  # its repository in the Hub's cache, or its manifest in Ollama's store
    weight_format: str | None = None  # its name may ask for one

    def __fspath__(self) -> str:
        """Returns the text by which another process finds this model."""
        return str(self.path) if self.source == "folder" else self.name

    @property
    def version(self) -> tuple[object, ...]:
        """Returns a value that changes whenever the model's files do."""
        with suppress(OSError):
            return tuple(file_identity(path.stat()) for path in self.files)
        return ()


def location(path: Path) -> Path:
    """Returns one spelling for each place. A file that is a link stays so, since models may share what it leads to."""
    return path.resolve() if path.is_dir() else path.parent.resolve() / path.name
