"""Opens the disk tier for a loaded model, or says why it has none."""

import logging

from tokenmill.backends.backend import DeviceBackend
from tokenmill.backends.ops import Model
from tokenmill.checkpoint.checkpoint import Checkpoint
from tokenmill.checkpoint.private_cache import create_private_folder
from tokenmill.engine.cache.disk.archive import Archive
from tokenmill.engine.cache.disk.fingerprint import model_fingerprint
from tokenmill.engine.cache.disk.store import Store
from tokenmill.engine.cache.disk.tier import DiskTier
from tokenmill.engine.cache.manager import KVCacheManager
from tokenmill.options import Options
from tokenmill.resources import format_bytes

logger = logging.getLogger(__name__)


def open_disk_tier(
    checkpoint: Checkpoint, model: Model, backend: DeviceBackend, cache: KVCacheManager, options: Options, context: int
) -> DiskTier | None:
    store = Store(options.prefix_cache_disk)
    try:
        create_private_folder(store.folder)
        fingerprint = model_fingerprint(checkpoint, model, backend, options, context)
    except OSError as error:
        logger.warning("prefixes are not cached in %s (%s); check TOKENMILL_CACHE", store.folder, error.strerror)
        return None
    logger.info("caching prefixes in %s, up to %s", store.folder, format_bytes(store.limit))
    return DiskTier(cache, backend, Archive(store, fingerprint, str(checkpoint.location)))
