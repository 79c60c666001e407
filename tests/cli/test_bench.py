import json

import pytest

from tests.support.commands import tokenmill

SHORT = ["--concurrency", "1,3", "--prompt-tokens", "20", "--max-tokens", "8"]


def test_the_table_has_a_row_for_each_concurrency(tiny):
    header, one, three, _, footer = tokenmill("bench", tiny, *SHORT).stdout.splitlines()
    assert [header.split()[0], one.split()[0], three.split()[0]] == ["streams", "1", "3"]
    assert footer.startswith("peak memory")


def test_json_has_every_figure(tiny):
    report = json.loads(tokenmill("bench", tiny, *SHORT, "--weight-format", "int4", "--json").stdout)
    assert "weights int4" in report["setup"]
    assert report["peak_memory_bytes"] > 10**7
    assert [row["concurrency"] for row in report["results"]] == [1, 3]
    assert all(len(row) == 6 and min(row.values()) > 0 for row in report["results"])


@pytest.mark.parametrize(
    ("flags", "message"),
    [(["--max-num-seqs", "1"], "--concurrency of 3 never ran at once"), (["--prompt-tokens", "999"], "do not fit")],
)
def test_what_cannot_be_measured_is_refused(tiny, flags, message):
    done = tokenmill("bench", tiny, *SHORT, *flags)
    assert (done.returncode, done.stdout) == (1, "")
    assert message in done.stderr
