// Markdown as models write it, parsed to a tree of plain objects. HTML in the source is only ever text.
// Unlike CommonMark, a newline is a line break, indenting makes no code block, and an unindented line ends a list.

import { node, parseInline } from "./markdown-inline.js";

// Each level of quotes and lists reads its lines once more, so a limit keeps the whole linear.
const MAX_DEPTH = 12;
// A browser takes more than linear time to lay out a table's columns.
const MAX_COLUMNS = 64;
const TAB_WIDTH = 4;

const FENCE = /^\s*(`{3,}(?=[^`]*$)|~{3,})/;
const HEADING = /^\s*(#{1,6})(?:\s|$)/;
const UNDERLINE = /^\s*(?:={3,}|-{3,})\s*$/;
const QUOTE = /^\s*> ?/;
const ITEM = /^\s*(?:[-*+]|(\d{1,9})[.)])(?:[ \t]{1,4}|$)/;
const ONLY_MARKS = /^[\s\-*+_=#>|:`~]*(?:\d{1,3}[.)]?)?$/;

/** With `unfinished`, more text is to come, and the end is shown as what it is likely to become. */
export function parseMarkdown(text, unfinished = false) {
  const lines = text.split(/\r\n?|\n/);
  // Such a line could yet become a rule, a fence, an item or a table's divider, so it waits.
  if (unfinished && ONLY_MARKS.test(lines.at(-1))) lines.pop();
  return new BlockParser(lines, 0, unfinished).parse();
}

class BlockParser {
  #lines;
  #depth;
  #unfinished;
  #next = 0;

  constructor(lines, depth, unfinished) {
    this.#lines = lines;
    this.#depth = depth;
    this.#unfinished = unfinished;
  }

  parse() {
    const blocks = [];
    while (!this.#atEnd) {
      if (isBlank(this.#line)) this.#take();
      else blocks.push((this.#reader() ?? this.#paragraph).call(this));
    }
    return blocks;
  }

  get #line() {
    return this.#lines[this.#next];
  }

  get #atEnd() {
    return this.#next >= this.#lines.length;
  }

  /** Whether the lines just taken may still grow. */
  get #growing() {
    return this.#unfinished && this.#atEnd;
  }

  #take() {
    return this.#lines[this.#next++];
  }

  #takeWhile(belongs) {
    const taken = [];
    while (!this.#atEnd && belongs(this.#line)) taken.push(this.#take());
    return taken;
  }

  /** The method that reads the block which starts on this line, or null for plain text. */
  #reader() {
    if (FENCE.test(this.#line)) return this.#code;
    if (HEADING.test(this.#line)) return this.#heading;
    if (isRule(this.#line)) return this.#rule;
    if (this.#depth < MAX_DEPTH && QUOTE.test(this.#line)) return this.#quote;
    if (this.#depth < MAX_DEPTH && ITEM.test(this.#line)) return this.#list;
    return this.#startsTable() ? this.#table : null;
  }

  #nested(lines) {
    return new BlockParser(lines, this.#depth + 1, this.#growing).parse();
  }

  #paragraph() {
    const first = this.#take();
    if (!this.#atEnd && UNDERLINE.test(this.#line)) {
      return node(this.#take().includes("=") ? "h1" : "h2", parseInline(first.trim(), false));
    }
    const rest = this.#takeWhile((line) => !isBlank(line) && !this.#reader());
    const text = [first, ...rest].map((line) => line.trim());
    return node("p", parseInline(text.join("\n"), this.#growing));
  }

  #code() {
    const opening = this.#take();
    const [matched, fence] = FENCE.exec(opening);
    const [language] = opening.slice(matched.length).trim().split(/\s/, 1);
    const closes = (line) => line.startsWith(fence) && line === fence[0].repeat(line.length);
    const indent = indentOf(opening);
    const lines = this.#takeWhile((line) => indentOf(line) >= indent + TAB_WIDTH || !closes(line.trim()));
    this.#take();
    const code = lines.map((line) => dedent(line, indent)).join("\n");
    const copy = node("button", ["Copy"], { type: "button", class: "copy" });
    return node("figure", [node("figcaption", [node("span", [language]), copy]), node("pre", [node("code", [code])])]);
  }

  #heading() {
    const line = this.#take();
    const [matched, hashes] = HEADING.exec(line);
    const text = line.slice(matched.length).trim();
    return node(`h${hashes.length}`, parseInline(text.replace(/ #{1,6}$/, ""), this.#growing));
  }

  #rule() {
    this.#take();
    return node("hr");
  }

  #quote() {
    const lines = this.#takeWhile((line) => QUOTE.test(line));
    return node("blockquote", this.#nested(lines.map((line) => line.replace(QUOTE, ""))));
  }

  #list() {
    const start = ITEM.exec(this.#line)[1];
    const continues = (marker) => marker && Boolean(marker[1]) === Boolean(start) && !isRule(this.#line);
    const items = [];
    while (!this.#atEnd && continues(ITEM.exec(this.#line))) items.push(this.#item());
    return start ? node("ol", items, { start }) : node("ul", items);
  }

  #item() {
    const first = this.#take();
    const [marker] = ITEM.exec(first);
    const indent = indentOf(first);
    // Models often indent by two under "1. ", which is less than CommonMark asks for.
    const rest = this.#takeWhile((line) => isBlank(line) || indentOf(line) >= indent + 2);
    const width = indent + marker.trimStart().length;
    return node("li", this.#nested([first.slice(marker.length), ...rest.map((line) => dedent(line, width))]));
  }

  #startsTable() {
    const below = this.#lines[this.#next + 1];
    if (below === undefined) return this.#unfinished && this.#line.trimStart().startsWith("|");
    return this.#line.includes("|") && below.includes("|") && cellsOf(below).every((cell) => /^:?-+:?$/.test(cell));
  }

  #table() {
    const header = this.#take();
    const headerGrows = this.#growing;
    const alignments = cellsOf(this.#take() ?? "").map(alignmentOf);
    const row = (line, tag, growing) => {
      const cells = cellsOf(line).map((cell, column, all) => {
        const children = parseInline(cell, growing && column === all.length - 1);
        return node(tag, children, alignments[column] ? { class: alignments[column] } : {});
      });
      return node("tr", cells);
    };
    const lines = this.#takeWhile((line) => line.includes("|") && !FENCE.test(line) && !HEADING.test(line));
    const body = lines.map((line, index) => row(line, "td", this.#growing && index === lines.length - 1));
    return node("table", [node("thead", [row(header, "th", headerGrows)]), node("tbody", body)]);
  }
}

const isBlank = (line) => !line.trim();

const isRule = (line) => /^\s*[-*_]/.test(line) && /^(?:-{3,}|\*{3,}|_{3,})$/.test(line.replace(/\s+/g, ""));

function indentOf(line) {
  let columns = 0;
  for (let i = 0; line[i] === " " || line[i] === "\t"; i++) columns += line[i] === " " ? 1 : TAB_WIDTH;
  return columns;
}

/** Removes up to so many columns of indentation. Tabs beyond them stay tabs, as code may need them. */
function dedent(line, columns) {
  let i = 0;
  for (; columns > 0 && (line[i] === " " || line[i] === "\t"); i++) columns -= line[i] === " " ? 1 : TAB_WIDTH;
  return line.slice(i);
}

function cellsOf(line) {
  const inner = line.trim().replace(/^\||(?<!\\)\|$/g, "");
  const cells = inner.split(/(?<!\\)\|/);
  if (cells.length > MAX_COLUMNS) cells.push(cells.splice(MAX_COLUMNS - 1).join("|"));
  return cells.map((cell) => cell.trim().replaceAll("\\|", "|"));
}

function alignmentOf(divider) {
  if (!divider.endsWith(":")) return null;
  return divider.startsWith(":") ? "center" : "right";
}
