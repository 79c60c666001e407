"""Implements OVMS's modes that fill and list a model repository."""

import argparse
import os
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from tokenmill.api.tasks import task_of
from tokenmill.checkpoint.hub.names import is_hub_name, parse_hub_name
from tokenmill.checkpoint.hub.repository import model_folder, pull
from tokenmill.checkpoint.opening import open_checkpoint
from tokenmill.checkpoint.openvino import is_ir
from tokenmill.compat.ovms.graph import GENERATION, GRAPH_FILE, TASKS, WEIGHT_FORMAT, Graph, find_graph, write_graph
from tokenmill.compat.ovms.servable import ServerOptions, translate
from tokenmill.compat.ovms.task_flags import graph_of
from tokenmill.errors import InvalidInputError, ModelLoadError
from tokenmill.models.building import check_runnable


def pull_model(args: argparse.Namespace) -> Path:
    """Pulls the model and returns its folder. The graph is rewritten, before a new download becomes visible."""
    finished: list[Path] = []
    pull_runnable = partial(pull, overwrite=bool(args.overwrite_models), precheck=check_runnable)

    def finish(model: Path) -> None:
        folder = model if model.is_dir() else model.parent
        is_converted = model.is_file() or is_ir(model)
        if is_converted and args.weight_format:
            raise InvalidInputError("weight-format", "does not apply to GGUF or OpenVINO IR", "leave it out")
        draft = None
        if source := args.draft_source_model:
            model_folder(folder, source)  # checks the name
            draft = pull_runnable(source, _draft_folder(folder, source))
        graph = graph_of(args, args.task or _infer_task(model), folder, model, draft)
        if not is_converted:
            graph.notes.setdefault(WEIGHT_FORMAT, "int8")
        save(graph)
        finished.append(model)

    folder = model_folder(args.model_repository_path, args.source_model)
    model = pull_runnable(args.source_model, folder, gguf_filename=args.gguf_filename, finish=finish)
    if not finished:
        finish(model)
    return folder


def local_graph(args: argparse.Namespace) -> Graph:
    """Builds the graph that the flags describe for the model at --model_path."""
    path: Path = args.model_path
    if not path.exists():
        raise InvalidInputError("model_path", f"is {path}, which does not exist", "check it")
    folder, draft = path if path.is_dir() else path.parent, None
    if source := args.draft_source_model:
        draft = Path(source) if Path(source).exists() else _draft_folder(folder, source)
    model = folder / args.gguf_filename if args.gguf_filename else path
    return graph_of(args, args.task or _infer_task(model), folder, model, draft)


def save(graph: Graph) -> None:
    translate(graph, ServerOptions())  # a graph that could never load is not written
    write_graph(graph)


def list_models(repository: Path) -> Iterator[str]:
    """Yields the folders that have a graph.

    It skips hidden ones, which hold unfinished downloads, and follows each link once.
    """
    if not repository.is_dir():
        raise ModelLoadError(f"{repository} is not a folder; check --model_repository_path")
    seen: set[Path] = set()
    for name, folders, _ in os.walk(repository, followlinks=True):
        folder = Path(name)
        is_new, graph = folder.resolve() not in seen, find_graph(folder)
        seen.add(folder.resolve())
        if graph and is_new:
            yield str(folder.relative_to(repository))
        is_version = graph == folder / "1" / GRAPH_FILE
        children = [child for child in folders if not child.startswith(".") and not (is_version and child == "1")]
        folders[:] = sorted(children) if is_new else []


def _infer_task(model: Path) -> str:
    try:
        ours = task_of(open_checkpoint(model))
    except ModelLoadError:  # the load will report it
        return GENERATION
    return next(name for name, task in TASKS.items() if task.ours == ours)


def _draft_folder(folder: Path, source: str) -> Path:
    name = parse_hub_name("draft_source_model", source).repo_id if is_hub_name(source) else source
    return folder / name.replace("/", "-")
