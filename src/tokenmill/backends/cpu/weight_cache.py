"""Keeps packed weights on disk, so that the next start only has to map them.

An entry is the packed bytes and then their XXH3-128 digest. Its name is a digest of everything that decides those
bytes. Beside it lies a note for each model file that it has been made from, so that a model's entries can be found.
"""

import contextlib
import hashlib
import logging
import mmap
import os
import shutil
import time
import uuid
from collections.abc import Iterable
from pathlib import Path

import xxhash

from tokenmill.checkpoint.files import ModelFile
from tokenmill.checkpoint.local.model import location
from tokenmill.checkpoint.private_cache import cache_folder, create_private_folder, make_private, private_opener
from tokenmill.errors import ModelLoadError
from tokenmill.resources import is_locked, lock_file, parse_bytes, prefer_huge_pages

logger = logging.getLogger(__name__)

PARTIAL_FILES = "*.partial"

_VERSION = 1  # raise it when a layout or a quantizer changes
_DIGEST_BYTES = 16
_DEFAULT_LIMIT = "32GiB"
_DISK_RESERVE = 2**30  # never take the last of a disk
_ABANDONED_SECONDS = 10  # a writer locks its file just after it creates it
_SETTLING_SECONDS = 2


class WeightCache:
    def __init__(self) -> None:
        self.folder = cache_folder("packed-weights")
        limit = os.environ.get("TOKENMILL_CACHE_LIMIT") or _DEFAULT_LIMIT
        try:
            self.limit = parse_bytes(limit)
        except ValueError:
            raise ModelLoadError(f"TOKENMILL_CACHE_LIMIT is {limit!r}; give a size such as 10GiB, or 0") from None

    def entry_for(self, sources: Iterable[ModelFile], recipe: str) -> Path | None:
        """Returns the path for the weights that `recipe` makes of these files, or None if the cache cannot be used."""
        self._remove_abandoned()
        if not self.limit:
            with contextlib.suppress(OSError):  # entries may be left from when the cache was on
                make_private(self.folder)
            return None
        try:
            create_private_folder(self.folder)
            contents = [self.digest_of(source) for source in sources]
        except OSError as error:
            self._warn_not_cached(error.strerror)
            return None
        return self.folder / f"v{_VERSION}-{xxhash.xxh3_128_hexdigest(repr((contents, recipe)).encode())}.bin"

    def read(self, entry: Path, size: int) -> mmap.mmap | None:
        try:
            with entry.open("rb") as file:
                pages = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        except (OSError, ValueError):  # the latter for an empty file
            return None
        prefer_huge_pages(pages)
        if len(pages) != size + _DIGEST_BYTES or xxhash.xxh3_128_digest(memoryview(pages)[:size]) != pages[size:]:
            logger.warning("the cached weights in %s are damaged, and will be rebuilt", entry)
            return None
        with contextlib.suppress(OSError):
            os.utime(entry)  # the least recently used goes first
        return pages

    def write(self, entry: Path, packed: mmap.mmap) -> None:
        if len(packed) > self.limit:
            self._warn_not_cached("they are larger than TOKENMILL_CACHE_LIMIT")
            return
        try:
            self._make_room(len(packed))
            if shutil.disk_usage(self.folder).free < len(packed) + _DISK_RESERVE:
                self._warn_not_cached("the disk is nearly full")
                return
            self._write_atomically(entry, packed, xxhash.xxh3_128_digest(packed))
        except OSError as error:
            self._warn_not_cached(error.strerror)

    def note_use(self, entry: Path, source: ModelFile) -> None:
        place = os.fsencode(location(source.path))
        note = entry.with_name(f"{entry.stem}.{xxhash.xxh3_64_hexdigest(place)}.use")
        with contextlib.suppress(OSError):
            if entry.exists() and not note.exists():
                self._write_atomically(note, place)

    def uses(self) -> dict[Path, dict[Path, Path]]:
        """Returns, for each entry that has notes, the model file in each."""
        uses: dict[Path, dict[Path, Path]] = {}
        for note in self.folder.glob("*.use"):
            with contextlib.suppress(OSError):
                source = Path(os.fsdecode(note.read_bytes()))
                uses.setdefault(note.with_suffix("").with_suffix(".bin"), {})[note] = source
        return uses

    def remove(self, entry: Path) -> None:
        for path in self.folder.glob(f"{entry.stem}.*"):
            path.unlink(missing_ok=True)

    def sizes(self, pattern: str = "*.bin") -> dict[Path, int]:
        """Returns the size of each entry, or of each file that matches a pattern, least recently used first."""
        stats = {}
        for path in self.folder.glob(pattern):
            with contextlib.suppress(FileNotFoundError):  # another process may be making room too
                stats[path] = path.stat()
        return {path: stats[path].st_size for path in sorted(stats, key=lambda path: stats[path].st_mtime)}

    def clear(self) -> None:
        """Deletes every entry. Engines that are running keep what they have mapped."""
        with contextlib.suppress(FileNotFoundError):
            shutil.rmtree(self.folder)

    def digest_of(self, source: ModelFile) -> bytes:
        """Returns a file's digest. It is remembered until the file changes, so that a warm start need not read it."""
        identity = (str(source.path.resolve()), source.identity)
        memo = self.folder / f"{xxhash.xxh3_128_hexdigest(repr(identity).encode())}.source"
        with contextlib.suppress(OSError):
            if len(digest := memo.read_bytes()) == _DIGEST_BYTES:
                return digest
        with source.opened() as file:
            digest = hashlib.file_digest(file, xxhash.xxh3_128).digest()
        # A file system's clock is coarse, so a file that has just changed can change again unseen.
        if time.time() - source.path.stat().st_ctime > _SETTLING_SECONDS:
            with contextlib.suppress(OSError):
                self._write_atomically(memo, digest)
        return digest

    def _remove_abandoned(self) -> None:
        """Deletes the partial files of writers that were killed. A live writer holds a lock on its file."""
        with contextlib.suppress(OSError):
            for partial in self.sizes(PARTIAL_FILES):
                with contextlib.suppress(OSError), partial.open("rb") as file:
                    if time.time() - partial.stat().st_mtime > _ABANDONED_SECONDS and not is_locked(file):
                        partial.unlink()

    def _make_room(self, size: int) -> None:
        self._remove_abandoned()
        sizes = self.sizes()
        excess = sum(sizes.values()) + size - self.limit
        for path, freed in sizes.items():
            if excess > 0:
                self.remove(path)
                excess -= freed

    def _write_atomically(self, path: Path, *pieces: bytes | mmap.mmap) -> None:
        partial = path.with_name(f"{uuid.uuid4().hex}.partial")
        try:
            with open(partial, "xb", opener=private_opener) as file:
                lock_file(file)
                file.writelines(pieces)
                file.flush()
                partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)

    def _warn_not_cached(self, reason: str | None) -> None:
        logger.warning(
            "the packed weights are not cached in %s (%s); the next start packs them again",
            self.folder,
            reason,
        )
