"""Stores named pieces of bytes in a folder that processes share, under one cap.

Pieces are appended to a few segment files, and an SQLite index says where each lies. The files alone say how full the
folder is and what was used last, so no damage to the index can break the cap. Whoever adds bytes holds the lock.
"""

import json
import os
import secrets
import shutil
import sqlite3
import time
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from typing import NamedTuple

from filelock import FileLock

from tokenmill.arithmetic import round_up
from tokenmill.checkpoint.private_cache import cache_folder, create_private_folder, private_opener
from tokenmill.resources import format_bytes

DISK_ERRORS = (OSError, sqlite3.Error, UnicodeError)  # the last is for text in a damaged index
FREE_BYTES = 2 * 2**30  # of the disk, which the cache gives way to

_INDEX, _LOCK = "index-v1.sqlite", "lock"
_PAGE_BYTES = 1024
_SCHEMA = f"""
PRAGMA page_size = {_PAGE_BYTES};
PRAGMA auto_vacuum = FULL;
BEGIN;
CREATE TABLE pieces (name BLOB PRIMARY KEY, segment TEXT, start INTEGER, length INTEGER) WITHOUT ROWID;
CREATE TABLE models (id TEXT PRIMARY KEY, name TEXT) WITHOUT ROWID;
PRAGMA user_version = 1;
COMMIT;
"""
_PASSING_FAULTS = ("SQLITE_BUSY", "SQLITE_FULL", "SQLITE_IOERR", "SQLITE_CANTOPEN", "SQLITE_READONLY", "SQLITE_NOMEM")
_SEGMENTS = 64  # in a full folder
_PIECES_AT_ONCE = 64
_NAMES_IN_A_QUERY = 512
_FILE_BLOCK_BYTES = 4096
_LOCK_SECONDS = 10


class Location(NamedTuple):
    segment: str
    start: int
    length: int


class Shelf(NamedTuple):
    """Says whose pieces a segment holds. Both ids stand in its file's name."""

    model_id: str
    model_name: str
    owner_id: str

    @property
    def prefix(self) -> str:
        return f"{self.model_id}-{self.owner_id}-"


class Store:
    """Finds, reads and writes pieces. Any thread may call its methods, and each may raise one of `DISK_ERRORS`."""

    def __init__(self, limit: int = 0) -> None:
        self.folder = cache_folder("prefix-cache").absolute()
        self.limit = limit
        self._segment_bytes = limit // _SEGMENTS

    def tidy(self) -> None:
        """Mends what a killed or careless process has left, and evicts down to the cap."""
        with self._locked() as index:
            self._make_room(index, 0, 0)
            self._forget_missing(index)

    def find(self, names: Sequence[bytes]) -> dict[bytes, Location]:
        """Returns where the stored ones lie. They count as just used, and the first as the last to be evicted."""
        with closing(self._connect()) as index:
            found = self._locate(index, names)
        now = time.time_ns()
        for age, segment in enumerate(dict.fromkeys(found[name].segment for name in names if name in found)):
            with suppress(FileNotFoundError):
                os.utime(self.folder / segment, ns=(now - 1000 * age,) * 2)
        return found

    def read(self, location: Location) -> bytes:
        with (self.folder / location.segment).open("rb", buffering=0) as file:
            return os.pread(file.fileno(), location.length, location.start)

    def write(self, shelf: Shelf, pieces: Mapping[bytes, bytes]) -> int:
        """Adds the pieces that are not stored yet, as far as there is room, and returns their bytes."""
        written = 0
        with self._locked() as index:
            stored = self._locate(index, list(pieces))
            for batch in self._batches({name: data for name, data in pieces.items() if name not in stored}):
                size = sum(map(len, batch.values()))
                if size > self.limit // 2 or not self._make_room(index, size, len(batch)):
                    continue
                self._append(index, shelf, batch)
                written += size
        return written

    def remove_pieces(self, names: Iterable[bytes]) -> None:
        with self._locked() as index, index:
            index.executemany("DELETE FROM pieces WHERE name = ?", [(name,) for name in names])

    def remove_segment(self, segment: str) -> None:
        (self.folder / segment).unlink(missing_ok=True)

    def clear(self, prefixes: tuple[str, ...]) -> None:
        """Deletes the segments whose names start with one of the prefixes. No lock or index can prevent that."""
        self._remove_segments(prefixes)
        with suppress(*DISK_ERRORS), self._locked() as index:
            self._forget_missing(index)

    def sizes(self) -> Counter[str]:
        """Returns the bytes that are stored for each model id."""
        sizes: Counter[str] = Counter()
        for segment, stat in self._segments().items():
            sizes[segment.partition("-")[0]] += stat.st_size
        return sizes

    def model_names(self) -> dict[str, str]:
        with suppress(sqlite3.Error, ValueError), closing(self._connect()) as index:
            return {model_id: json.loads(name) for model_id, name in index.execute("SELECT id, name FROM models")}
        return {}

    def _connect(self) -> sqlite3.Connection:
        """Opens the index for one operation, since anyone may delete or replace it in between."""
        index = sqlite3.connect(f"{(self.folder / _INDEX).as_uri()}?mode=rw", _LOCK_SECONDS, uri=True)
        index.execute("PRAGMA synchronous = OFF")  # a power cut can cost only misses
        return index

    @contextmanager
    def _locked(self) -> Iterator[sqlite3.Connection]:
        if not self.folder.exists():
            create_private_folder(self.folder)
        with FileLock(self.folder / _LOCK, timeout=_LOCK_SECONDS, mode=0o600):
            with suppress(FileExistsError):  # closing an index that exists would drop this process's locks on it
                os.close(private_opener(str(self.folder / _INDEX), os.O_CREAT | os.O_EXCL))
            try:
                with closing(self._connect()) as index:
                    if index.execute("PRAGMA user_version").fetchone() != (1,):
                        self._remove_segments()  # nothing could find their pieces
                        index.executescript(_SCHEMA)
                    yield index
            except (sqlite3.Error, UnicodeError) as error:
                if not getattr(error, "sqlite_errorname", "").startswith(_PASSING_FAULTS):
                    self._remove_segments()
                    for path in self.folder.glob(f"{_INDEX}*"):
                        path.unlink()
                raise

    def _segments(self) -> dict[str, os.stat_result]:
        """Returns the segments, least recently used first. Another release's files count too, so that they age out."""
        stats = {}
        for path in self.folder.glob("*"):
            if not path.name.startswith((_INDEX, _LOCK)) and not path.is_dir():
                with suppress(FileNotFoundError):
                    stats[path.name] = path.stat()
        return dict(sorted(stats.items(), key=lambda item: item[1].st_mtime_ns))

    def _locate(self, index: sqlite3.Connection, names: Sequence[bytes]) -> dict[bytes, Location]:
        found: dict[bytes, Location] = {}
        columns = "name, segment, CAST(IFNULL(start, -1) AS INTEGER), CAST(IFNULL(length, 0) AS INTEGER)"
        for first in range(0, len(names), _NAMES_IN_A_QUERY):
            part = names[first : first + _NAMES_IN_A_QUERY]
            rows = index.execute(f"SELECT {columns} FROM pieces WHERE name IN ({','.join('?' * len(part))})", part)
            found |= {name: Location(*location) for name, *location in rows}
        segments = self._segments() if found else {}
        return {
            name: at
            for name, at in found.items()
            if at.segment in segments and 0 <= at.start < at.start + at.length <= segments[at.segment].st_size
        }

    def _batches(self, pieces: Mapping[bytes, bytes]) -> Iterator[dict[bytes, bytes]]:
        batch: dict[bytes, bytes] = {}
        for name, data in pieces.items():
            if batch and (
                len(batch) == _PIECES_AT_ONCE or sum(map(len, [data, *batch.values()])) > self._segment_bytes
            ):
                yield batch
                batch = {}
            batch[name] = data
        if batch:
            yield batch

    def _make_room(self, index: sqlite3.Connection, size: int, num_pieces: int) -> bool:
        """Evicts until these pieces fit under the cap and leave the disk its free space. Returns whether they do."""
        sizes = {name: round_up(stat.st_size, _FILE_BLOCK_BYTES) for name, stat in self._segments().items()}
        # Each new row may split two pages, and the index's journal may come to a little more than the index itself.
        index_bytes = 3 * ((self.folder / _INDEX).stat().st_size + (2 * num_pieces + 8) * _PAGE_BYTES)
        over_cap = sum(sizes.values()) + index_bytes + size + _FILE_BLOCK_BYTES - self.limit
        too_full = FREE_BYTES + size - shutil.disk_usage(self.folder).free
        excess = max(over_cap, too_full)
        if excess <= 0:
            return True
        for segment, freed in sizes.items():
            if excess > 0:
                self.remove_segment(segment)
                excess -= freed
        self._forget_missing(index)
        if too_full > sum(sizes.values()):
            raise OSError(f"the disk has less than {format_bytes(FREE_BYTES)} free")
        return excess <= 0

    def _append(self, index: sqlite3.Connection, shelf: Shelf, pieces: Mapping[bytes, bytes]) -> None:
        """Writes the pieces before their rows, so that a kill in between leaves only bytes that nothing refers to."""
        unfilled = (name for name, stat in self._segments().items() if stat.st_size < self._segment_bytes)
        new_name = f"{shelf.prefix}{secrets.token_hex(6)}.kv"
        segment = next((name for name in unfilled if name.startswith(shelf.prefix)), new_name)
        rows = []
        with open(self.folder / segment, "ab", opener=private_opener) as file:
            for name, data in pieces.items():
                rows.append((name, segment, file.tell(), len(data)))
                file.write(data)
        with index:
            index.executemany("INSERT OR REPLACE INTO pieces VALUES (?, ?, ?, ?)", rows)
            # As JSON, since a path need not be valid UTF-8.
            index.execute("INSERT OR REPLACE INTO models VALUES (?, ?)", (shelf.model_id, json.dumps(shelf.model_name)))

    def _forget_missing(self, index: sqlite3.Connection) -> None:
        """Deletes the rows of the segments and the models that are gone."""
        with index:
            for table, column, present in (("pieces", "segment", self._segments()), ("models", "id", self.sizes())):
                query = f"DELETE FROM {table} WHERE {column} NOT IN (SELECT value FROM json_each(?))"
                index.execute(query, [json.dumps(list(present))])

    def _remove_segments(self, prefixes: tuple[str, ...] = ("",)) -> None:
        for segment in self._segments():
            if segment.startswith(prefixes):
                self.remove_segment(segment)
