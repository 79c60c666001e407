"""Lays out a store as Ollama does: manifests by name, and blobs by digest."""

import hashlib
import json


def add_to_store(store, name, **layers):
    """`name` is host/namespace/model/tag. A layer is bytes, text, or a value to write as JSON."""

    def blob(media_type, value):
        content = (
            value if isinstance(value, bytes) else (value if isinstance(value, str) else json.dumps(value)).encode()
        )
        digest = hashlib.sha256(content).hexdigest()
        (store / "blobs").mkdir(parents=True, exist_ok=True)
        (store / f"blobs/sha256-{digest}").write_bytes(content)
        return {"mediaType": media_type, "digest": f"sha256:{digest}", "size": len(content)}

    manifest = {
        "schemaVersion": 2,
        "mediaType": "application/vnd.docker.distribution.manifest.v2+json",
        "config": blob("application/vnd.docker.container.image.v1+json", {"model_format": "gguf"}),
        "layers": [blob(f"application/vnd.ollama.image.{kind}", value) for kind, value in layers.items()],
    }
    path = store / "manifests" / name
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(manifest))
    return path


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}
