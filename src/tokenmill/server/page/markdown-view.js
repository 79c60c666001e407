// Shows Markdown in an element, and keeps it current as the text grows.

import { element } from "./dom.js";
import { parseMarkdown } from "./markdown-blocks.js";

const COPIED_MS = 1500;

export class MarkdownView {
  element = element("div", { class: "markdown" });
  #tree = [];

  constructor(text = "") {
    this.element.addEventListener("click", ({ target }) => target.matches(".copy") && copyCode(target));
    this.show(text);
  }

  show(text, unfinished = false) {
    const tree = parseMarkdown(text, unfinished);
    patch(this.element, this.#tree, tree);
    this.#tree = tree;
  }
}

function build(node) {
  if (typeof node === "string") return document.createTextNode(node);
  return element(node.tag, node.attributes, node.children.map(build));
}

/** Changes only what differs, so that selections, focus and a click under way outlive the next token. */
function patch(parent, before, after) {
  const shown = [...parent.childNodes];
  // A translator or an extension may have rewritten the page.
  if (shown.length !== before.length) {
    parent.replaceChildren();
    for (const node of after) parent.append(build(node));
    return;
  }
  after.forEach((node, i) => {
    const old = before[i];
    if (node === old) return;
    if (old === undefined) parent.append(build(node));
    else if (extendsText(shown[i], node)) shown[i].appendData(node.slice(shown[i].length));
    else if (isSameElement(old, node)) patch(shown[i], old.children, node.children);
    else shown[i].replaceWith(build(node));
  });
  for (const extra of shown.slice(after.length)) extra.remove();
}

const extendsText = (shown, node) => shown instanceof Text && typeof node === "string" && node.startsWith(shown.data);

function isSameElement(a, b) {
  return a.tag && a.tag === b.tag && JSON.stringify(a.attributes) === JSON.stringify(b.attributes);
}

async function copyCode(button) {
  const code = button.closest("figure").querySelector("code");
  let copied = true;
  try {
    await navigator.clipboard.writeText(code.textContent);
  } catch {
    // There is no clipboard API over plain HTTP from another machine.
    getSelection().selectAllChildren(code);
    copied = document.execCommand("copy");
  }
  button.textContent = copied ? "Copied" : "Copy failed";
  setTimeout(() => (button.textContent = "Copy"), COPIED_MS);
}
