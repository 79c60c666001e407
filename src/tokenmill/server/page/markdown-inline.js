// The Markdown within one block, in one pass. A node is a string or {tag, attributes, children}.

// Bounds both the depth of the tree and the search for a closing mark's partner.
const MAX_OPEN_MARKS = 16;
const MAX_MARK_LENGTH = 4;
const SAFE_PROTOCOLS = ["http:", "https:", "mailto:"];
const ENTITIES = { "&amp;": "&", "&lt;": "<", "&gt;": ">", "&quot;": '"', "&nbsp;": "\u00a0" };

// ASCII only, so that emphasis can close after full-width punctuation in scripts that use no spaces.
const PUNCTUATION = /[!-/:-@[-`{-~]/;
const TOKEN = new RegExp(
  String.raw`\\${PUNCTUATION.source}|\\?\n|<br ?/?>|\x60+|\*+|_+|~+|!?\[|\]|<|\bhttps?://|&(?:amp|lt|gt|quot|nbsp);`,
  "g",
);
// These give up at a second open parenthesis or angle bracket, so failed tries do not cover the same text again.
const DESTINATION = /\(<?((?:[^\s()<>]|\([^\s()]*\)){0,2048})>?(?: "[^"\n]{0,256}")?\)/y;
const UNFINISHED_DESTINATION = /\((?:[^\s()]|\([^\s()]*\)){0,2048}(?:\([^\s()]*| "[^"\n]{0,256}"?)?$/y;
const BARE_ADDRESS = /(?:[^\s()<>[\]"*`]|\([^\s()]*\)){1,2048}/y;
const BRACKETED_ADDRESS = /<((?:https?|mailto):[^\s<>]{1,2048})>/y;

export const node = (tag, children = [], attributes = {}) => ({ tag, attributes, children });

/** With `unfinished`, more text is to come, so marks that are still open are taken to close at the end. */
export function parseInline(text, unfinished) {
  return new InlineParser(text, unfinished).parse();
}

class InlineParser {
  #text;
  #unfinished;
  #position = 0;
  #nodes = [];
  /** Marks that wait for a partner: each is plain text at `#nodes[index]` until one comes. */
  #open = [];
  /** For each length of a run of backticks, where such runs start, last first. */
  #backticks = new Map();

  constructor(text, unfinished) {
    this.#text = text;
    this.#unfinished = unfinished;
    for (const run of [...text.matchAll(/`+/g)].reverse()) {
      if (!this.#backticks.has(run[0].length)) this.#backticks.set(run[0].length, []);
      this.#backticks.get(run[0].length).push(run.index);
    }
  }

  parse() {
    for (let found; (found = this.#match(TOKEN, this.#position)); ) {
      this.#nodes.push(this.#text.slice(this.#position, found.index));
      this.#position = found.index + found[0].length;
      this.#read(found[0], found.index);
    }
    this.#nodes.push(this.#text.slice(this.#position));
    while (this.#unfinished && this.#open.length) {
      const opener = this.#open.at(-1);
      if (opener.mark === "[") this.#open.pop();
      else this.#emphasize(opener, this.#nodes[opener.index].length);
    }
    return joinText(this.#nodes);
  }

  #match(pattern, position) {
    pattern.lastIndex = position;
    return pattern.exec(this.#text);
  }

  #read(token, start) {
    if (token.endsWith("\n") || token.startsWith("<br")) this.#nodes.push(node("br"));
    else if (token[0] === "\\") this.#nodes.push(token[1]);
    else if (token[0] === "&") this.#nodes.push(ENTITIES[token]);
    else if (token[0] === "`") this.#readCode(token);
    else if (token.endsWith("[")) this.#pushOpener("[", token);
    else if (token === "]") this.#readLinkEnd();
    else if (token === "<") this.#readBracketedAddress(start);
    else if (token.startsWith("http")) this.#readBareAddress(start);
    else this.#readEmphasis(token, start);
  }

  #pushOpener(mark, text, twoWay = false) {
    if (this.#open.length === MAX_OPEN_MARKS) this.#open.shift();
    this.#open.push({ mark, index: this.#nodes.length, twoWay });
    this.#nodes.push(text);
  }

  /** Removes and returns all that follows an opener. Marks left open in there stay text. */
  #takeAfter(opener) {
    this.#open.length = this.#open.indexOf(opener) + 1;
    return joinText(this.#nodes.splice(opener.index + 1));
  }

  #readCode(run) {
    const closers = this.#backticks.get(run.length) ?? [];
    while (closers.at(-1) < this.#position) closers.pop();
    if (!closers.length && !this.#unfinished) {
      this.#nodes.push(run);
      return;
    }
    const end = closers.at(-1) ?? this.#text.length;
    const code = this.#text.slice(this.#position, end).replaceAll("\n", " ");
    const padded = code.startsWith(" ") && code.endsWith(" ") && code.trim();
    if (code) this.#nodes.push(node("code", [padded ? code.slice(1, -1) : code]));
    this.#position = end + run.length;
  }

  #readEmphasis(run, start) {
    // The next character decides what a run at the very end means.
    if (this.#unfinished && this.#position === this.#text.length && run.length <= MAX_MARK_LENGTH) return;
    const mark = run[0];
    const { opens, closes } = sidesOf(run, this.#text[start - 1] ?? " ", this.#text[this.#position] ?? " ");
    let left = run.length;
    while (closes && left) {
      // In *a**b**c*, the first ** starts strong text and does not end the emphasis.
      const fits = (other) => !((opens || other.twoWay) && this.#nodes[other.index].length + left === 3);
      const opener = this.#open.findLast((other) => other.mark === mark && fits(other));
      if (!opener) break;
      left -= this.#emphasize(opener, left);
    }
    if (!left) return;
    if (opens) this.#pushOpener(mark, mark.repeat(left), closes);
    else this.#nodes.push(mark.repeat(left));
  }

  /** Wraps what follows the opener, and returns how many of the `available` closing marks that took. */
  #emphasize(opener, available) {
    const marks = this.#nodes[opener.index];
    const used = Math.min(marks.length, available, 2);
    const tag = opener.mark === "~" ? "del" : used === 2 ? "strong" : "em";
    const children = this.#takeAfter(opener);
    this.#nodes[opener.index] = marks.slice(used);
    if (marks.length === used) this.#open.pop();
    this.#nodes.push(node(tag, children));
    return used;
  }

  #readLinkEnd() {
    const opener = this.#open.findLast((other) => other.mark === "[");
    const destination = opener && this.#match(DESTINATION, this.#position);
    const href = destination && safeAddress(destination[1]);
    if (href) {
      // An image is a link too: loading it would tell its host whatever the model wrote into the address.
      const label = withoutLinks(this.#takeAfter(opener));
      this.#nodes[opener.index] = link(href, label.length ? label : [destination[1]]);
      this.#position += destination[0].length;
    } else if (opener && this.#unfinished && this.#match(UNFINISHED_DESTINATION, this.#position)) {
      this.#nodes[opener.index] = "";
      this.#position = this.#text.length;
    } else {
      this.#nodes.push("]");
    }
    if (opener) this.#open.splice(this.#open.indexOf(opener), 1);
  }

  #readBracketedAddress(start) {
    const found = this.#match(BRACKETED_ADDRESS, start);
    const href = found && safeAddress(found[1]);
    this.#nodes.push(href ? link(href, [found[1]]) : "<");
    if (href) this.#position = start + found[0].length;
  }

  #readBareAddress(start) {
    let end = start + this.#match(BARE_ADDRESS, start)[0].length;
    while (".,:;!?'_~".includes(this.#text[end - 1])) end--;
    const address = this.#text.slice(start, end);
    const href = safeAddress(address);
    this.#nodes.push(href ? link(href, [address]) : address);
    this.#position = end;
  }
}

/** Whether a run of marks can open and can close emphasis, going by its neighbours. */
function sidesOf(run, before, after) {
  const mark = run[0];
  const arithmetic = /\d/.test(before) && /\d/.test(after);
  if (arithmetic || run.length > MAX_MARK_LENGTH || (mark === "~" && run.length !== 2)) return {};
  const touches = (inner, outer) => {
    if (/\s/.test(inner)) return false;
    if (mark === "_") return !/[\p{L}\p{N}]/u.test(outer);
    return !PUNCTUATION.test(inner) || /\s/.test(outer) || PUNCTUATION.test(outer);
  };
  return { opens: touches(after, before), closes: touches(before, after) };
}

/** The address as the browser will read it, or null unless it is absolute and of a kind that runs nothing. */
function safeAddress(address) {
  const url = URL.canParse(address) && new URL(address);
  return url && SAFE_PROTOCOLS.includes(url.protocol) ? url.href : null;
}

function link(href, children) {
  return node("a", children, { href, title: href, target: "_blank", rel: "noopener noreferrer" });
}

function withoutLinks(nodes) {
  const unwrap = (each) => (each.tag === "a" ? each.children : { ...each, children: withoutLinks(each.children) });
  return joinText(nodes.flatMap((each) => (typeof each === "string" ? each : unwrap(each))));
}

function joinText(nodes) {
  const joined = [];
  for (const each of nodes) {
    if (typeof each === "string" && typeof joined.at(-1) === "string") joined[joined.length - 1] += each;
    else if (each) joined.push(each);
  }
  return joined;
}
