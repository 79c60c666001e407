#!/usr/bin/env python3
"""Time one long answer as the chat page shows it in Chromium, and as a client that only reads it, taking turns.

The browser is on the same machine, and draws without a GPU. Needs the `test` extra, and `chromium` on the PATH.
"""

import argparse
import json
import shutil
import statistics
import time

import psutil
from playwright.sync_api import Page, sync_playwright
from servers import TOKENMILL_SERVE, fetch, running

PROMPT = "Write a long tutorial on Python in Markdown, with headings, lists, tables and code."
FIELDS = {"seed": 1, "temperature": 0.8, "dry_multiplier": 0.8, "ignore_eos": True, "stream": True}
WATCH_FRAMES = """() => {
  window.longFrames = [];
  new PerformanceObserver((list) => longFrames.push(...list.getEntries())).observe({ type: "long-animation-frame" });
}"""


def processor_seconds() -> dict[str, float]:
    seconds = {"renderer": 0.0, "browser": 0.0}
    for process in psutil.Process().children(recursive=True):
        command = " ".join(process.cmdline())
        if "server.markdown" in command or "chromium" in command:
            seconds["browser" if "chromium" in command else "renderer"] += sum(process.cpu_times()[:2])
    return seconds


def time_reading(port: int, fields: dict[str, object]) -> float:
    start = time.perf_counter()
    status, _ = fetch(port, "/v1/chat/completions", {"messages": [{"role": "user", "content": PROMPT}]} | fields)
    assert status == 200
    return time.perf_counter() - start


def time_page(page: Page, port: int, fields: dict[str, object]) -> float:
    page.add_init_script(f"""const [ask, fields] = [fetch, {json.dumps(fields)}];
      window.fetch = (path, options) => path !== "v1/chat/completions" ? ask(path, options)
        : ask(path, {{ ...options, body: JSON.stringify({{ ...JSON.parse(options.body), ...fields }}) }});""")
    page.goto(f"http://127.0.0.1:{port}")
    page.locator("body:not([inert]) #message").fill(PROMPT)
    page.wait_for_timeout(3000)  # the renderer starts
    page.evaluate(WATCH_FRAMES)
    before, start = processor_seconds(), time.perf_counter()
    # Playwright's own waits poll the page, which would count as the page's work.
    page.evaluate("""() => new Promise((done) => {
      const stop = document.getElementById("stop");
      new MutationObserver(() => stop.hidden && done()).observe(stop, { attributes: true });
      document.getElementById("send").click();
    })""")
    seconds = time.perf_counter() - start
    shares = ", ".join(f"{name} {(spent - before[name]) / seconds:.1%}" for name, spent in processor_seconds().items())
    frames = page.evaluate("longFrames.map(({ duration }) => Math.round(duration))")
    print(f"{page.locator('.facts').inner_text()}; of one core: {shares}; frames over 50 ms: {frames}")
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--tokens", type=int, default=5000)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    fields = FIELDS | {"max_tokens": args.tokens}
    flags = ["--weight-format", "int8", "--no-enable-speculation", "--threads", args.threads]
    ratios = []
    with running([*TOKENMILL_SERVE, args.model, *flags]) as port, sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=["--disable-gpu"])
        time_reading(port, fields | {"max_tokens": 50})
        for _ in range(args.rounds):
            reading = time_reading(port, fields)
            with browser.new_page() as page:
                shown = time_page(page, port, fields)
            print(f"read in {reading:.1f} s, shown in {shown:.1f} s")
            ratios.append(shown / reading)
    print(f"the page costs {statistics.median(ratios) - 1:.1%}")


if __name__ == "__main__":
    main()
