// Builds elements from the server's trees. A node is a string, or a tag with its attributes and its children.

import { copyButton, element } from "./dom.js";

const MATHML = "http://www.w3.org/1998/Math/MathML";
const BLOCKS = /^(p|h[1-6]|ul|ol|li|blockquote|pre)$/;

/** Changes only what differs, so that selections, focus and a click under way outlive the next token. */
export function patch(parent, before, after) {
  // A translator or an extension may have rewritten the page.
  if (parent.childNodes.length !== before.length) {
    parent.replaceChildren();
    before = [];
  }
  after.forEach((node, i) => {
    const old = before[i];
    if (node === old) return;
    const shown = parent.childNodes[i];
    if (old === undefined) parent.append(build(node));
    else if (typeof node === "string" && shown instanceof Text) editText(shown, node);
    else if (isSameElement(old, node)) patch(node[0] === "pre" ? shown.querySelector("code") : shown, old[2], node[2]);
    else shown.replaceWith(build(node));
  });
  while (parent.childNodes.length > after.length) parent.lastChild.remove();
}

/** Returns the blocks with more text at the end of the last, and the tag that it went into. A table takes none. */
export function withTail(blocks, tail) {
  const last = blocks.at(-1);
  if (typeof last === "string") return [[...blocks.slice(0, -1), last + tail], ""];
  if (last?.[0] === "table") return [blocks, "table"];
  if (!BLOCKS.test(last?.[0])) return [[...blocks, tail], ""];
  const [children, tag] = withTail(last[2], tail);
  return [[...blocks.slice(0, -1), [last[0], last[1], children]], tag || last[0]];
}

function build(node) {
  if (typeof node === "string") return document.createTextNode(node);
  const [tag, attributes, children] = node;
  if (tag === "pre") return codeBlock(attributes.title, children.map(build));
  if (tag === "a") {
    const link = { ...attributes, title: attributes.href, target: "_blank", rel: "noopener noreferrer" };
    return element("a", link, children.map(build));
  }
  // No tag of the Markdown's starts with m, and all of MathML's do.
  if (!tag.startsWith("m")) return element(tag, attributes, children.map(build));
  const made = document.createElementNS(MATHML, tag);
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
  for (const child of children) made.append(build(child));
  return made;
}

function codeBlock(language, children) {
  const code = element("code", {}, children);
  const caption = [element("span", {}, [language]), copyButton(() => code.textContent, "Copy code")];
  return element("figure", {}, [element("figcaption", {}, caption), element("pre", { tabindex: 0 }, [code])]);
}

function editText(shown, text) {
  if (text.startsWith(shown.data)) shown.appendData(text.slice(shown.length));
  else shown.data = text;
}

function isSameElement(a, b) {
  return Array.isArray(a) && Array.isArray(b) && a[0] === b[0] && JSON.stringify(a[1]) === JSON.stringify(b[1]);
}
