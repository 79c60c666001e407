"""Reads a batch's requests and appends its answers, so that a run that is killed loses and repeats no row.

An answer's id holds its request's line number and a digest of that line and of the model. So the output alone
says what is done.
"""

import codecs
import os
import re
from array import array
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import xxhash

from tokenmill.cli.reporting import CommandError
from tokenmill.resources import try_lock_file
from tokenmill.server.batch import AnsweredRow, Row

_START = b'{"id":"batch_req_'
_ID = re.compile(re.escape(_START) + rb'(\d{1,12})_([0-9a-f]{8})"')
_SUCCESS_ENDING = b'"error":null}\n'


class BatchFiles:
    """Holds both files open, and five bytes for each line."""

    def __init__(self, requests: Path, answers: Path, model: str) -> None:
        self._digest = partial(xxhash.xxh32_intdigest, seed=xxhash.xxh32_intdigest(os.fsencode(model)))
        self.num_rows = self.num_done = self.num_failed = 0
        self._requests_path, self._answers_path = requests, answers
        with ExitStack() as stack:
            self._requests = stack.enter_context(requests.open("rb"))
            if self._requests.read(2) in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE):
                raise CommandError(f"{requests} is UTF-16; save it as UTF-8")
            self._digests, self._is_done = array("I", [0]), bytearray(1)  # by line number
            for _, line in self._lines():
                self._digests.append(self._digest(line))
                self._is_done.append(not line)
                self.num_rows += bool(line)
            if answers.exists() and not answers.is_file():
                raise CommandError(f"{answers} is not a plain file, which a batch needs to go on from; name one")
            self._answers = stack.enter_context(answers.open("a+b"))
            if not try_lock_file(self._answers):
                raise CommandError(f"another run is writing {answers}; wait for it, or name another file")
            self._read_answers()
            self.close = stack.pop_all().close

    def unanswered(self) -> Iterator[Row]:
        for number, line in self._lines():
            if number >= len(self._digests) or self._digests[number] != self._digest(line):
                raise CommandError(f"{self._requests_path} has changed during the run; run it again")
            if not self._is_done[number]:
                yield Row(f"batch_req_{number}_{self._digests[number]:08x}", number, line)

    def write(self, row: AnsweredRow) -> None:
        self._answers.writelines(row.pieces)
        self._answers.flush()
        self.num_done += 1
        self.num_failed += row.has_failed

    def _lines(self) -> Iterator[tuple[int, bytes]]:
        self._requests.seek(0)
        for number, line in enumerate(self._requests, 1):
            yield number, line.removeprefix(codecs.BOM_UTF8).strip()

    def _read_answers(self) -> None:
        """Notes the rows that are there, and cuts off a last one that a kill has left unfinished."""
        self._answers.seek(0)
        for line in self._answers:
            if not line.endswith(b"\n") and _START.startswith(line[: len(_START)]):
                self._answers.truncate(self._answers.tell() - len(line))
                break
            number = int(found[1]) if (found := _ID.match(line)) else 0
            if not (found and number < len(self._digests) and self._digests[number] == int(found[2], 16)):
                cause = f"{self._answers_path} holds lines that do not answer {self._requests_path} with this model"
                raise CommandError(f"{cause}; move it away, or name another output file")
            self.num_done += not self._is_done[number]
            self.num_failed += not line.endswith(_SUCCESS_ENDING)
            self._is_done[number] = True
