"""Keeps one model's pieces in the store, so that only someone who has a piece's prompt can find or read it.

A piece is known by a secret, which is a digest of the prefix that it stands for. Its name in the index and its AES-GCM
key are both derived from that secret and the model's fingerprint. Neither of those is stored.
"""

import logging
import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from hashlib import blake2b
from typing import TypeVar

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from tokenmill.engine.cache.disk.store import DISK_ERRORS, Location, Shelf, Store

logger = logging.getLogger(__name__)

_NONCE_BYTES = 12

K = TypeVar("K")


class Archive:
    """Encrypts and decrypts pieces. Its methods wait for the disk, and any fault of the disk counts as a miss."""

    def __init__(self, store: Store, fingerprint: bytes, model_name: str) -> None:
        self.store = store
        self._fingerprint = fingerprint
        self._model_name = model_name
        self._model_id = self._derive(b"model", b"", 8).hex()
        self._has_warned = False

    def tidy(self) -> None:
        with self._warning_once():
            self.store.tidy()

    def find(self, secrets: Mapping[K, bytes]) -> dict[K, Location]:
        """Returns the locations of the pieces that are stored, under the same keys as their secrets."""
        names = {key: self._name(secret) for key, secret in secrets.items()}
        with suppress(*DISK_ERRORS):
            found = self.store.find(list(names.values()))
            return {key: found[name] for key, name in names.items() if name in found}
        return {}

    def read(self, secret: bytes, location: Location) -> bytes | None:
        """Returns a piece, or None if it is gone. A damaged one takes its segment with it, to be written anew."""
        with suppress(*DISK_ERRORS):
            sealed = memoryview(self.store.read(location))
            with suppress(InvalidTag, ValueError):  # the latter if even the nonce is cut short
                return self._cipher(secret).decrypt(sealed[:_NONCE_BYTES], sealed[_NONCE_BYTES:], None)
            self.store.remove_segment(location.segment)
        return None

    def write(self, owner: bytes, pieces: Mapping[bytes, bytes]) -> int:
        """Stores pieces by their secrets, and returns how many bytes that took."""
        sealed = {}
        for secret, data in pieces.items():
            nonce = os.urandom(_NONCE_BYTES)  # a GPU may compute other bits for the same prefix
            sealed[self._name(secret)] = nonce + self._cipher(secret).encrypt(nonce, data, None)
        with self._warning_once():
            return self.store.write(self._shelf(owner), sealed)
        return 0

    def remove(self, secrets: Iterable[bytes]) -> None:
        with self._warning_once():
            self.store.remove_pieces(map(self._name, secrets))

    def clear(self, owner: bytes) -> None:
        """Deletes an owner's pieces of this model, also those from other formats and releases."""
        with self._warning_once():
            namesakes = [model_id for model_id, name in self.store.model_names().items() if name == self._model_name]
            shelf = self._shelf(owner)
            self.store.clear(
                tuple(shelf._replace(model_id=model_id).prefix for model_id in (self._model_id, *namesakes))
            )

    def _shelf(self, owner: bytes) -> Shelf:
        return Shelf(self._model_id, self._model_name, _owner_id(owner))

    def _name(self, secret: bytes) -> bytes:
        return self._derive(b"name", secret, 16)

    def _cipher(self, secret: bytes) -> AESGCM:
        return AESGCM(self._derive(b"key", secret, 32))

    def _derive(self, purpose: bytes, secret: bytes, size: int) -> bytes:
        return blake2b(secret, digest_size=size, key=self._fingerprint, person=purpose).digest()

    @contextmanager
    def _warning_once(self) -> Iterator[None]:
        try:
            yield
        except DISK_ERRORS as error:
            if not self._has_warned:
                logger.warning("the prefix cache in %s cannot be written (%s)", self.store.folder, error)
            self._has_warned = True


def clear_owner(owner: bytes) -> None:
    """Deletes an owner's pieces of every model."""
    store = Store()
    with suppress(*DISK_ERRORS):
        if model_ids := store.sizes():
            store.clear(tuple(Shelf(model_id, "", _owner_id(owner)).prefix for model_id in model_ids))


def _owner_id(owner: bytes) -> str:
    return blake2b(owner, digest_size=4).hexdigest()
