"""Key files as people save them, and whom the commands admit by default. No server is started."""

import pytest

from tokenmill.cli import flags, ovms, serve_flags
from tokenmill.compat.ovms import flags as ovms_flags
from tokenmill.errors import InvalidInputError


@pytest.fixture
def key_file(tmp_path):
    def save(text, encoding="utf-8"):
        (tmp_path / "key").write_bytes(text.encode(encoding))
        return str(tmp_path / "key")

    return save


def serve_settings(*arguments):
    parser = flags.Parser("serve", "", "")
    serve_flags.add_flags(parser)
    return serve_flags.settings(parser.parse(["model", *arguments]))


def ovms_settings(*arguments):
    return ovms._settings(ovms_flags.Parser().parse_args(["--rest_port", "8000", *arguments]), None)


@pytest.mark.parametrize(
    ("text", "key"),
    [
        ("# API key\nsk-a\n", "sk-a"),
        ("\ufeff# API key\r\n\r\n  sk-a \r\n\t# sk-old\r\n", "sk-a"),
        ("sk-a#1  # for the laptop", "sk-a#1"),
        ("a long phrase\n", "a long phrase"),
    ],
)
def test_a_key_file_may_have_comments_and_blank_lines(key_file, text, key, caplog):
    assert serve_settings("--api-key-file", key_file(text)).api_keys == [key]
    assert ovms_settings("--api_key_file", key_file(text)).api_keys == [key]
    assert not caplog.text


def test_further_lines_of_a_key_file_are_reported_and_not_admitted(key_file, caplog):
    assert serve_settings("--api-key-file", key_file("sk-a\nsk-old\n")).api_keys == ["sk-a"]
    notice = caplog.text
    assert "only the first is admitted" in notice
    assert "sk-" not in notice


@pytest.mark.parametrize(
    ("text", "encoding", "cause"), [("# sk-a\n\n", "utf-8", "no key"), ("sk-a", "utf-16", "UTF-8")]
)
def test_a_key_file_that_cannot_be_read_rightly_is_refused(key_file, text, encoding, cause):
    with pytest.raises(InvalidInputError, match=cause) as caught:
        serve_settings("--api-key-file", key_file(text, encoding))
    assert "sk-a" not in str(caught.value)


def test_allowed_hosts_may_be_listed_or_repeated():
    hosts = serve_settings("--allowed-hosts", "a.example, b.example", "--allowed-hosts", '["c"]').allowed_hosts
    assert hosts == ["a.example", "b.example", "c"]
    assert ovms_settings("--allowed_hosts", "a.example,c").allowed_hosts == ["a.example", "c"]


def test_ovms_binds_loopback_without_a_key_and_admits_no_origin(monkeypatch, caplog):
    monkeypatch.setenv("API_KEY", " ")
    assert (ovms_settings().host, ovms_settings().allowed_origins) == ("127.0.0.1", [])
    assert ovms_settings("--rest_bind_address", "0.0.0.0").host == "0.0.0.0"
    monkeypatch.setenv("API_KEY", "secret")
    assert (ovms_settings().host, ovms_settings().allowed_origins) == ("0.0.0.0", [])
    assert ovms_settings("--rest_bind_address", "::1").host == "::1"
    assert ovms_settings("--allowed_origins", "*", "--allow_credentials").allow_credentials
    assert not ovms_settings("--allow_credentials", "--allowed_methods", "GET").allowed_origins
    assert "name pages with --allowed_origins" in caplog.text
