"""The chat page's Markdown renderer, in Chromium."""

import random
import re

import pytest

from tests.support.browser import PATIENCE_MS, chromium, watched_page

HTML_OF = """async ([text, unfinished]) => {
  const view = new (await import("./page/markdown-view.js")).MarkdownView();
  view.show(text, unfinished);
  return view.element.innerHTML;
}"""

STREAMED = """async (pieces) => {
  const { MarkdownView } = await import("./page/markdown-view.js");
  const view = new MarkdownView();
  const found = { elements: [], stale: [] };
  for (let count = 1; count <= pieces.length + 1; count++) {
    const [text, unfinished] = [pieces.slice(0, count).join(""), count <= pieces.length];
    const fresh = new MarkdownView();
    fresh.show(text, unfinished);
    view.show(text, unfinished);
    if (!view.element.isEqualNode(fresh.element)) found.stale.push(text);
    for (const each of view.element.querySelectorAll("*")) {
      found.elements.push([each.localName, ...each.getAttributeNames(), each.protocol ?? ""].join(" ").trim());
    }
  }
  return { ...found, elements: [...new Set(found.elements)], text: view.element.textContent };
}"""

# In a worker, so that a parser gone quadratic fails the test and does not hang it.
PARSED_IN_WORKER = """([text, patience]) => new Promise((resolve, reject) => {
  const worker = new Worker("parse-worker.js", { type: "module" });
  worker.onmessage = ({ data }) => { worker.terminate(); resolve(data); };
  worker.onerror = ({ message }) => reject(new Error(message));
  setTimeout(() => { worker.terminate(); reject(new Error("the parser hangs")); }, patience);
  worker.postMessage(text);
})"""
WORKER = """import { parseMarkdown } from "./page/markdown-blocks.js";
onmessage = ({ data }) => {
  const found = { nodes: 0, depth: 0 };
  const visit = (node, depth) => {
    found.nodes++;
    found.depth = Math.max(found.depth, depth);
    for (const child of node.children ?? []) visit(child, depth + 1);
  };
  for (const block of parseMarkdown(data, true)) visit(block, 1);
  postMessage(found);
};"""


@pytest.fixture(scope="module")
def page(smol_server):
    with chromium() as browser, watched_page(browser) as page:
        page.context.route(
            "**/parse-worker.js", lambda route: route.fulfill(body=WORKER, content_type="text/javascript")
        )
        page.goto(smol_server.url)
        yield page


def html_of(page, text, *, unfinished=False):
    """Without the parts that every link and every code block has."""
    html = page.evaluate(HTML_OF, [text, unfinished])
    html = re.sub(r' title="[^"]*" target="_blank" rel="noopener noreferrer"', "", html)
    return re.sub(
        r"<figure>.*?<span>(.*?)</span>.*?<code>(.*?)</code>.*?</figure>", r"<pre \1>\2</pre>", html, flags=re.S
    )


@pytest.mark.parametrize(
    ("text", "html"),
    [
        ("a\r\nb\n\n\nc", "<p>a<br>b</p><p>c</p>"),
        ("# a #\n### C#\n#b", "<h1>a</h1><h3>C#</h3><p>#b</p>"),
        ("a\n===\nb\n\n---\n* * *", "<h1>a</h1><p>b</p><hr><hr>"),
        ("*a* __b__ ~~c~~", "<p><em>a</em> <strong>b</strong> <del>c</del></p>"),
        ("***a** b*", "<p><em><strong>a</strong> b</em></p>"),
        ("*a**b**c*", "<p><em>a<strong>b</strong>c</em></p>"),
        ("**注意。**这是", "<p><strong>注意。</strong>这是</p>"),
        ("a_b_c 2*3*4 a * b ~5 \\*c\\* **d `e", "<p>a_b_c 2*3*4 a * b ~5 *c* **d `e</p>"),
        ("`*a*` `` ` `` &lt;b>", "<p><code>*a*</code> <code>`</code> &lt;b&gt;</p>"),
        ("```py\n\t*a*\n\n# b\n```\nc", "<pre py>\t*a*\n\n# b</pre><p>c</p>"),
        ("````\n```\n````", "<pre >```</pre>"),
        (
            "3. a\n  - b\n\n4. c\nd",
            '<ol start="3"><li><p>a</p><ul><li><p>b</p></li></ul></li><li><p>c</p></li></ol><p>d</p>',
        ),
        ("- a\n  ```\n    b\n  ```", "<ul><li><p>a</p><pre >  b</pre></li></ul>"),
        ("> a\n> > b", "<blockquote><p>a</p><blockquote><p>b</p></blockquote></blockquote>"),
        (
            "a | b\n:-: | --:\n| `c\\|d` | e<br>f |",
            '<table><thead><tr><th class="center">a</th><th class="right">b</th></tr></thead><tbody>'
            '<tr><td class="center"><code>c|d</code></td><td class="right">e<br>f</td></tr></tbody></table>',
        ),
        ('[*a*](https://a.test/b_(c) "d")', '<p><a href="https://a.test/b_(c)"><em>a</em></a></p>'),
        ("(http://a.test/b_c_).", '<p>(<a href="http://a.test/b_c">http://a.test/b_c</a>_).</p>'),
        ("<mailto:a@b.test>", '<p><a href="mailto:a@b.test">mailto:a@b.test</a></p>'),
        ("![](http://a.test/b.png)", '<p><a href="http://a.test/b.png">http://a.test/b.png</a></p>'),
        ("[![a](http://b.test)](http://c.test)", '<p><a href="http://c.test/">a</a></p>'),
        ("[a](/b) [c](//d.test) e[0](f)", "<p>[a](/b) [c](//d.test) e[0](f)</p>"),
    ],
)
def test_finished_text(page, text, html):
    assert html_of(page, text) == html


@pytest.mark.parametrize(
    ("text", "html"),
    [
        ("a **", "<p>a </p>"),
        ("a **b *c", "<p>a <strong>b <em>c</em></strong></p>"),
        ("a **b*", "<p>a <strong>b</strong></p>"),
        ("a `b", "<p>a <code>b</code></p>"),
        ("a [b](https://c.te", "<p>a b</p>"),
        ("a\n-", "<p>a</p>"),
        ("```c\na\n``", "<pre c>a</pre>"),
        ("1. **a\n2", '<ol start="1"><li><p><strong>a</strong></p></li></ol>'),
        ("| a |\n|-", "<table><thead><tr><th>a</th></tr></thead><tbody></tbody></table>"),
        ("*a\n\nb", "<p>*a</p><p>b</p>"),
    ],
)
def test_unfinished_text(page, text, html):
    assert html_of(page, text, unfinished=True) == html


def test_columns_past_the_limit_share_the_last_cell(page):
    html = html_of(page, "|a" * 66 + "\n|-")
    assert "<tr>" + "<th>a</th>" * 63 + "<th>a|a|a</th></tr>" in html


def test_random_text_loses_no_word_makes_only_harmless_elements_and_streams_to_the_same_result(page):
    marks = [*"*_`[]()<>|\\!#-\t\"'& \n\r\0\u2028", "**", "~~", "\n\n", "\n```\n", "\n- ", "\n  1. ", "\n> ", "\n# "]
    marks += [
        "\n---\n",
        "|\n|-|:-:|\n|",
        "](https://a.test)",
        "](javascript:a)",
        "](data:,)",
        "<mailto:a>",
        " http://a ",
    ]
    marks += ["<script>", "<img src=a onerror=a>", "<br>"]
    tags = (
        "p br h1 h2 h3 h4 h5 h6 hr em strong del code pre figure figcaption span blockquote ul li table thead tbody tr"
    )
    allowed = {*tags.split(), "ol start", "button type class", "th", "td", "th class", "td class"}
    allowed |= {f"a href title target rel {protocol}:" for protocol in ("http", "https", "mailto")}
    rng = random.Random(0)
    seen = set()
    for _ in range(200):
        pieces = [rng.choice(marks) if rng.random() < 0.7 else f"w{place}w" for place in range(rng.randrange(60))]
        text = "".join(pieces)
        found = page.evaluate(STREAMED, pieces)
        assert not found["stale"]
        assert set(found["elements"]) <= allowed, text
        assert re.findall(r"w\d+w", found["text"]) == re.findall(r"w\d+w", text), text
        seen |= set(found["elements"])
    assert {"em", "strong", "code", "pre", "li", "td", "blockquote", "a href title target rel https:"} <= seen


SIZE = 400_000
HOSTILE = {
    **{
        repr(unit): "a\n" + unit * (SIZE // len(unit)) + "a"
        for unit in ("*a ", "a* _b ", "[", "[a](", "<http:", "http://(", "\\``", "> ", "- ", " ", "|", "a|\n", "- a\n ")
    },
    "nested emphasis": "*a " * (SIZE // 6) + "a* " * (SIZE // 6),
    "nested links": "[" * (SIZE // 12) + "a" + "](http://a)" * (SIZE // 12),
    "unmatched backticks": "".join("a" + "`" * length for length in range(1, 900)),
    "a staircase": "".join("  " * level + "- a\n" for level in range(600)),
    "a wide header over short rows": "|a" * (SIZE // 8) + "\n" + "|-" * (SIZE // 8) + "\n|a" * (SIZE // 8),
    "spaces in a heading": "# a" + " " * SIZE + "a",
    "almost a fence": "`" * SIZE + "a`",
}


@pytest.mark.parametrize("name", HOSTILE)
def test_hostile_text_makes_a_shallow_tree_of_linear_size(page, name):
    found = page.evaluate(PARSED_IN_WORKER, [HOSTILE[name], PATIENCE_MS])
    assert 0 < found["nodes"] < 2 * len(HOSTILE[name])
    assert found["depth"] < 100
