"""The README's commands and the manual's first examples, as they are written, but on the smallest SmolLM2."""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.checkpoints import SMOL
from tests.support.commands import tokenmill
from tests.support.serving import Client, serve_command, text_of
from tests.support.vision import noise

ROOT = Path(__file__).parents[1]
PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")]


def blocks(page, language):
    text = (ROOT / page).read_text().replace("SmolLM2-360M", "SmolLM2-135M").replace("\\\n", "")
    return re.findall(rf"^```{language}\n(.*?)^```", text, re.MULTILINE | re.DOTALL)


def readme_commands():
    """scripts/test has done the installing."""
    found = re.findall(r"\btokenmill (.*)", "".join(blocks("README.md", "sh")))
    return [shlex.split(line, comments=True) for line in found]


@pytest.mark.parametrize("arguments", readme_commands(), ids=" ".join)
def test_a_command_of_the_readme(arguments, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    noise(400, 80).save("photo.jpg")
    if arguments[0] == "serve":
        with serve_command(tmp_path / "log", *arguments[1:]) as (_, url):
            assert "Paris" in text_of(Client(url).chat("What is the capital of France?", model=SMOL, max_tokens=16))
        return
    done = tokenmill(*arguments, "--temperature", 0, stdin="In one word, what is the capital of France?\n")
    assert done.returncode == 0, done.stderr
    assert done.stdout.strip() if "--image" in arguments else "Paris" in done.stdout


@pytest.mark.parametrize("page", ["README.md", "docs/python.md", "docs/embeddings.md"])
def test_the_first_python_example(page):
    assert subprocess.check_output([sys.executable, "-c", blocks(page, "python")[0]], text=True).strip()


def test_the_c_example(tmp_path):
    (tmp_path / "client.c").write_text(blocks("docs/c-abi.md", "c")[0])
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    assert subprocess.check_output(blocks("docs/c-abi.md", "sh")[0], shell=True, cwd=tmp_path, env=environment).strip()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!https?:)([\w./-]*)(?:#([\w-]+))?\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings], file
