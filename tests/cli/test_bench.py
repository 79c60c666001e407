import json

import pytest

from tests.support.commands import tokenmill
from tests.support.pooling import save_family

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


def test_a_model_that_embeds_is_measured_in_inputs(tmp_path):
    save_family(tmp_path, "bert")
    report = json.loads(tokenmill("bench", tmp_path, "--concurrency", "3", "--prompt-tokens", "20", "--json").stdout)
    [row] = report["results"]
    assert (report["task"], row["tokens_per_second"]) == ("embed", pytest.approx(20 * row["inputs_per_second"]))
    assert "--max-tokens is for a model that generates" in tokenmill("bench", tmp_path, *SHORT).stderr


@pytest.mark.parametrize(
    ("flags", "message"),
    [(["--max-num-seqs", "1"], "--concurrency of 3 never ran at once"), (["--prompt-tokens", "999"], "do not fit")],
)
def test_what_cannot_be_measured_is_refused(tiny, flags, message):
    done = tokenmill("bench", tiny, *SHORT, *flags)
    assert (done.returncode, done.stdout) == (1, "")
    assert message in done.stderr
