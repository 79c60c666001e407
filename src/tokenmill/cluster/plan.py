"""Describes the model, the replicas and the server that a cluster is to run."""

from collections.abc import Callable
from typing import NamedTuple

from tokenmill.api.loaded_model import LoadedModel
from tokenmill.options import Options
from tokenmill.server.served_model import ServedModel
from tokenmill.server.settings import Settings


class ClusterPlan(NamedTuple):
    model: str
    options: Options
    replicas: int
    to_served_model: Callable[[LoadedModel], ServedModel]  # gives the model its names and limits
    settings: Settings
    url: str
