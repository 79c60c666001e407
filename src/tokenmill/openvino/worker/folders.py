"""Shows genai a vision model's image settings where it looks for them."""

import json
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from tokenmill.checkpoint.folder import read_processor_config

_SETTINGS = "preprocessor_config.json"


@contextmanager
def with_image_settings(folder: Path) -> Iterator[str]:
    """Yields a folder with preprocessor_config.json.

    Newer exports nest those settings in processor_config.json, which genai may ignore.
    """
    if (folder / _SETTINGS).exists():
        yield str(folder)
        return
    with tempfile.TemporaryDirectory(prefix="tokenmill-") as view:
        Path(view, _SETTINGS).write_text(json.dumps(dict(read_processor_config(folder).values)))
        for path in folder.iterdir():
            Path(view, path.name).symlink_to(path)
        yield view
