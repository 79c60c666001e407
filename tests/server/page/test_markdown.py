"""Markdown, from the model's text to the page."""

import random
import re

import pytest
from playwright.sync_api import expect

from tests.support.chat_page import answer, ask, questions, send, visit
from tests.support.serving import refusal
from tokenmill.server.markdown import process
from tokenmill.server.markdown.tree import render


def html_of(nodes):
    """A formula is written as its symbols between dollar signs, and highlighting is left out."""
    parts = []
    for node in nodes:
        if isinstance(node, str):
            parts.append(node)
            continue
        tag, attributes, children = node
        values = "".join(f" {value}" for value in attributes.values() if value)
        inner = html_of(children)
        if tag == "span" or tag[0] == "m":
            parts.append(f"${inner}$" if tag == "math" else inner)
        else:
            parts.append(f"<{tag}>" if tag in ("br", "hr") else f"<{tag}{values}>{inner}</{tag}>")
    return "".join(parts)


def blocks_of(text):
    return render(text, is_unfinished=False)["blocks"]


def elements_of(nodes):
    for node in nodes:
        if not isinstance(node, str):
            yield node
            yield from elements_of(node[2])


@pytest.mark.parametrize(
    "text",
    [
        "2*x + 3*y",
        "2**3 + x**2, (a+b)*(c+d)*(e), a * b * c",
        r"C:\Users\me\.config, C:\*.txt, \\host\share\_new and \d+\.\d",
        "__init__, snake_case_name, *args and **kwargs",
        "SELECT *, COUNT(*) in src/*/a/*/b and *.py or *.js",
        "Revenue ($) and cost ($), **/*.py and src/**/a/**/b",
        "It costs $5 or $10, in $HOME/$USER, ~5 to ~7",
        "<b>tag</b> &amp; <br> <!-- a -->",
        "[a](/b) [c](//d.test) e[0](f) [g]: h",
        r"\( \frac{ \) and \(5% of x\) and \( a",
    ],
)
def test_text_that_is_not_markdown_stays_as_it_is(text):
    [(tag, _, pieces)] = blocks_of(text)
    assert (tag, "".join(pieces)) == ("p", text)


@pytest.mark.parametrize(
    ("text", "html"),
    [
        ("a\r\nb\n\n\nc", "<p>a<br>b</p><p>c</p>"),
        ("# a #\n### C#\n#b", "<h1>a</h1><h3>C#</h3><p>#b</p>"),
        (
            "*a* _b_ **c:**d ~~e~~ ***f** g*",
            "<p><em>a</em> <em>b</em> <strong>c:</strong>d <s>e</s> <em><strong>f</strong> g</em></p>",
        ),
        ("**注意。**这是", "<p><strong>注意。</strong>这是</p>"),
        (r"\*a\* b\_c \$5", "<p>*a* b_c $5</p>"),
        (r"Area \( \pi r^2 \), $a_1 * b_2$ and $$x<y$$", "<p>Area $πr2$, $a1*b2$ and $x<y$</p>"),
        ("So:\n\\[\na\n- b\n=\n\nc\n\\]\nEnd", "<p>So:<br>$a−b=c$<br>End</p>"),  # noqa: RUF001
        ("def f():\n    if x:\n        y()", "<p>def f():<br>    if x:<br>        y()</p>"),
        ("def f():\n\n    if x:\n        y()", "<p>def f():</p><pre>    if x:\n        y()</pre>"),
        ("```py\n\t*a*\n\n# b\n```\nc", "<pre py>\t*a*\n\n# b</pre><p>c</p>"),
        ("````\n```\n````", "<pre>```</pre>"),
        ("1. a\n   ```\nb\n  c\n```\n2. d", "<ol 1><li><p>a</p><pre>b\n  c</pre></li><li 2><p>d</p></li></ol>"),
        ("- ```sh\nb\n```\nc", "<ul><li><pre sh>b</pre></li></ul><p>c</p>"),
        ("- a\n```\nb\n  ```\n- c", "<ul><li><p>a</p></li></ul><pre>b</pre><ul><li><p>c</p></li></ul>"),
        ("1. a\n   ```\n   b\n2. c\n\n## d", "<ol 1><li><p>a</p><pre>b</pre></li><li 2><p>c</p></li></ol><h2>d</h2>"),
        ("- ```\n  a\n- ```py\n  b\n  ```", "<ul><li><pre>a</pre></li><li><pre py>b</pre></li></ul>"),
        ("So: $$\na+b\n$$\n\n## c\n\n$$\nd\n$$", "<p>So: $a+b$</p><h2>c</h2><p>$d$</p>"),
        ("- a: $$\n- b: $$", "<ul><li><p>a: $$</p></li><li><p>b: $$</p></li></ul>"),
        (
            "|a ($)|b ($)|\n|-|-|\n| $$ | $$$ |",
            "<table><thead><tr><th>a ($)</th><th>b ($)</th></tr></thead>"
            "<tbody><tr><td>$$</td><td>$$$</td></tr></tbody></table>",
        ),
        ("**src/** **/api** **LLM**s", "<p><strong>src/</strong> <strong>/api</strong> <strong>LLM</strong>s</p>"),
        (
            "**H**yper**T**ext Go**很好**用",
            "<p><strong>H</strong>yper<strong>T</strong>ext Go<strong>很好</strong>用</p>",
        ),
        ("3. a\n7. b", "<ol 3><li><p>a</p></li><li 7><p>b</p></li></ol>"),
        (
            "a | `|`\n:-: | --:\n| `c|d` $|x|$ | e<br>f | g |",
            "<table><thead><tr><th center>a</th><th right><code>|</code></th></tr></thead><tbody>"
            "<tr><td center><code>c|d</code> $|x|$</td><td right>e<br>f | g</td></tr></tbody></table>",
        ),
        ('[*a*](https://a.test/b_(c) "d")', "<p><a https://a.test/b_(c)><em>a</em></a></p>"),
        ("(http://a.test/b_c_).", "<p>(<a http://a.test/b_c>http://a.test/b_c</a>_).</p>"),
        ("![a](http://a.test/b.png)", "<p>!<a http://a.test/b.png>a</a></p>"),
    ],
)
def test_markdown(text, html):
    assert html_of(blocks_of(text)) == html


@pytest.mark.parametrize(
    "formula",
    [
        r"x = \frac{-b \pm \sqrt{b^2 - 4ac}}{2a}",
        r"\int_0^\infty e^{-x^2} \, dx \in \mathbb{R} \quad \text{for all } \mathbf{v}",
        r"\begin{pmatrix} 1 & 2 \\ 3 & 4 \end{pmatrix} \left( \begin{array}{c|r} a & b \end{array} \right)",
        r"f(x) = \begin{cases} 1 & x > 0 \\[4pt] 0 & \text{otherwise} \end{cases}",
        r"\begin{aligned} a &= b \\ &= \boxed{42} \end{aligned}",
        r"\lim_{n \to \infty} \sum_{i=1}^n \operatorname{tr}(\hat{A}_i) \approx 50\%",
    ],
)
def test_the_formulas_that_models_write_are_drawn(formula):
    blocks = blocks_of(f"$$\n{formula}\n$$")
    tags = [tag for tag, _, _ in elements_of(blocks)]
    assert "math" in tags
    assert ("mtr" in tags) == ("begin" in formula)
    assert not {"&", "\\"} & set(html_of(blocks))


def test_code_is_highlighted_once_it_is_whole():
    text = "```Python\ndef f():  # a\n    return 'b', 1\n```"
    spans = [(attributes["class"], *text) for tag, attributes, text in elements_of(blocks_of(text)) if tag == "span"]
    assert spans == [
        ("keyword", "def"),
        ("name", "f"),
        ("comment", "# a"),
        ("keyword", "return"),
        ("string", "'b'"),
        ("number", "1"),
    ]
    assert render(text, is_unfinished=True)["blocks"] == [("pre", {"title": "Python"}, [text[10:-4]])]


MARKS = [*"*_`[]()<>|\\!#-$\t\"'& \n\r\0\u2028\ufdd0", "**", "~~", "\n\n", "\n```\n", "\n- ", "\n  1. ", "\n> ", "\n# "]
MARKS += ["\n---\n", "|\n|-|:-:|\n|", "](https://a.test)", "](javascript:a)", "](data:,)", "<mailto:a>", " http://a "]
MARKS += [
    "<script>",
    "<img src=a onerror=a>",
    "<br>",
    r"\( ",
    r" \)",
    "\n$$\n",
    r"$\href{javascript:a}{b}\style{c:d}{e}$",
]


def random_pieces(rng, count):
    return [rng.choice(MARKS) if rng.random() < 0.7 else f" w{place}w " for place in range(count)]


def test_random_text_loses_no_word_and_makes_only_harmless_elements():
    rng, seen = random.Random(0), set()
    for _ in range(1500):
        text = "".join(random_pieces(rng, rng.randrange(60)))
        rendered = render(text, is_unfinished=False)
        assert len(rendered["blocks"]) == len(rendered["starts"])
        shown = html_of(rendered["blocks"]).replace("\N{PRIME}", "")  # a formula moves it behind a subscript
        assert re.findall(r"w\d+w", shown) == re.findall(r"w\d+w", text), text
        for tag, attributes, _ in elements_of(rendered["blocks"]):
            assert re.fullmatch(
                r"p|br|hr|h\d|em|strong|s|code|pre|span|blockquote|[uo]l|li|t[rhd]|t(able|head|body)|a|m\w+", tag
            )
            assert not {"style", "src"} & attributes.keys()
            assert "href" not in attributes or (tag == "a" and attributes["href"].startswith(("http", "mailto:")))
            seen.add(tag)
    assert {"em", "strong", "code", "pre", "li", "td", "blockquote", "a", "math"} <= seen


def test_a_text_that_takes_too_long_costs_only_itself(smol_server, monkeypatch):
    def post(*texts):
        return smol_server.http.post("/page/markdown", json={"texts": texts})

    assert "over 524288 characters" in refusal(post("a" * 2**19, "b"))["message"]
    with monkeypatch.context() as patch:
        patch.setattr(process, "_RENDER_SECONDS", 0.001)
        assert refusal(post("*a* " * 100_000), 422)["code"] == "not_rendered"
    assert post("a").json() == {"rendered": [{"blocks": [["p", {}, ["a"]]], "starts": [0]}]}


def test_what_the_model_wrote_is_what_the_page_shows(page, open_chat):
    lines = ["2*x + 3*y", r"C:\Users\me\.config", "    indented"]
    open_chat("\n".join(lines) + "\n\n\\( \\pi r^2 \\)\n\n1. a\n   ```py\nif b: c\n```\n2. d\n\n|e|\n|-|\n|`f|g`|")
    ask(page, "Go")
    expect(answer(page).locator("td")).to_have_text(["f|g"])
    assert answer(page).locator("p").first.inner_text() == "\n".join(lines)
    assert answer(page).locator("math msup").evaluate("power => power instanceof MathMLElement")
    expect(answer(page).locator("li .keyword")).to_have_text("if")
    expect(answer(page).locator("li").last).to_have_text("d")


def test_hostile_output_stays_text(page, open_chat):
    inert = [
        "<script>document.title = 'ran'</script>",
        "<img src=stolen onerror=\"document.title = 'ran'\">",
        "[a](javascript:alert(1)) [b](JaVaScRiPt:alert(1)) [c](data:text/html,d) <javascript:alert(1)>",
    ]
    open_chat(
        "\n\n".join([*inert, '![image](http://127.0.0.1/stolen"onclick="a)', r"$\text{<script>}\href{stolen}{a}$"])
    )
    requested = []
    page.on("request", lambda request: requested.append(request.url))
    ask(page, inert[1])
    expect(questions(page)).to_have_text(inert[1])
    expect(answer(page).locator("p")).to_have_text([*inert, "!image", re.compile("<script>")])
    link = answer(page).locator("[href]")
    expect(link).to_have_attribute("href", "http://127.0.0.1/stolen%22onclick=%22a")
    expect(link).to_have_attribute("rel", "noopener noreferrer")
    assert not [url for url in requested if "stolen" in url]
    assert page.title() != "ran"


def test_an_answer_is_shown_as_it_is_until_the_renderer_answers(page, open_chat):
    page.route("**/page/markdown", lambda route: route.fulfill(status=401))
    open_chat("# A\n\n*b*")
    ask(page, "Go")
    expect(answer(page).locator("p")).to_have_text("# A\n\n*b*")
    page.unroute_all()
    expect(answer(page).locator("em")).to_have_text("b")


def test_what_follows_a_code_block_is_outside_it_while_it_streams(page, open_chat, hold, tokenizer):
    steps = [len(tokenizer.encode("```\nx\n```" + more)) for more in ("", "\n\nSo **b** c")]
    gate = hold(open_chat("```\nx\n```\n\nSo **b** c d"), steps[0])
    send(page, "Go")
    expect(answer(page).locator("code")).to_have_text("x")
    gate.allow(steps[1] - steps[0])
    expect(answer(page).locator("p strong")).to_have_text("b")


STREAMED = """async (pieces) => {
  const { MarkdownView } = await import("./page/markdown-view.js");
  const [view, whole] = [new MarkdownView(), new MarkdownView()];
  let [text, now, numWaiting, sent, lost] = ["", 0, 0, 0, 0];
  const [realFetch, realNow, pause] = [fetch, performance.now, () => new Promise((done) => setTimeout(done))];
  performance.now = () => now;
  window.fetch = async (path, options) => {
    numWaiting++;
    sent += options.body.length;
    const answer = await (await realFetch(path, options)).json();
    numWaiting--;
    return { ok: true, json: () => answer };
  };
  const settle = async () => { do await pause(); while (numWaiting); };
  for (const piece of pieces) {
    now += 10000;
    view.show(text += piece, true);
    const word = text.match(/\\w+(?=\\W*$)/)?.[0] ?? "";
    await settle();
    lost += !view.element.textContent.includes(word);
  }
  view.show(text);
  whole.show(text);
  await settle();
  [window.fetch, performance.now] = [realFetch, realNow];
  return { isSame: view.element.isEqualNode(whole.element), lost, sent: sent / text.length };
}"""


def test_a_long_answer_streams_whole_and_is_not_sent_again_and_again(page, smol_server):
    part = "## Part\n\nSome **bold** words here.\n\n- one\n\n- two\n\n"
    part += "```\nx = y\n\nz = x\n```\n\n| a | b |\n|-|-|\n| c | d |\n\n"
    page.route("**/v1/models", lambda route: None)  # so that it asks for nothing else
    found = visit(page, smol_server.url).evaluate(STREAMED, re.findall(r".{1,23}", part * 20, re.S))
    assert found["isSame"]
    assert not found["lost"]
    assert found["sent"] < 10
