"""Logs what would otherwise be said again for every request, such as for each turn of an agent."""

import logging
from functools import lru_cache

logger = logging.getLogger(__name__)


@lru_cache(maxsize=1024)
def warn_once(message: str) -> None:
    logger.warning("%s", message)
