import os
from pathlib import Path

import pytest

from tokenmill.checkpoint.files import read_text
from tokenmill.checkpoint.private_cache import cache_folder
from tokenmill.errors import ModelLoadError


def test_a_bom_and_crlf_give_clean_text(tmp_path):
    (path := tmp_path / "file").write_bytes("é\r\nb\r\n".encode("utf-8-sig"))
    assert read_text(path) == "é\nb\n"


@pytest.mark.parametrize(
    ("text", "encoding"), [("key", "utf-16"), ("key", "utf-16-le"), ("key", "utf-16-be"), ("café", "cp1252")]
)
def test_another_encoding_is_named_as_the_cause(tmp_path, text, encoding):
    (path := tmp_path / "file").write_text(text, encoding)
    with pytest.raises(ModelLoadError, match="is not UTF-8 text; save it as UTF-8"):
        read_text(path)


def test_a_pipe_is_read_whole():
    reader, writer = os.pipe()
    with os.fdopen(reader):
        with os.fdopen(writer, "w") as pipe:
            pipe.write("key")
        assert read_text(Path(f"/dev/fd/{reader}")) == "key"


def test_a_size_limit_admits_a_file_of_that_size(tmp_path):
    (path := tmp_path / "file").write_text("abcd")
    assert read_text(path, 4) == "abcd"
    with pytest.raises(ModelLoadError, match="is over 3 bytes"):
        read_text(path, 3)


@pytest.mark.parametrize(("xdg", "expected"), [("", "/home/a/.cache"), ("/x", "/x"), ("~/x", "/home/a/x"), ("x", "x")])
def test_the_default_cache_folder(monkeypatch, xdg, expected):
    monkeypatch.delenv("TOKENMILL_CACHE", raising=False)
    monkeypatch.setenv("HOME", "/home/a")
    monkeypatch.setenv("XDG_CACHE_HOME", xdg)
    assert cache_folder("weights") == Path(expected, "tokenmill", "weights")
