// Shows Markdown in an element, and keeps it current as the text grows. The server renders it. While a text grows, only
// its last blocks are sent, and what has come since is shown as plain text.

import { renderMarkdown } from "./api.js";
import { element } from "./dom.js";
import { patch, withTail } from "./markdown-tree.js";

const MIN_PAUSE_MS = 400;
// Pausing this many times as long as a rendering took bounds its share of the processor, however long the block.
const PAUSE_PER_RENDERING = 40;
const MAX_PAUSE_MS = 3000;
const BATCH_CHARACTERS = 100_000;
const BATCH_TEXTS = 200;
const OPEN_BLOCKS = 2; // the last may yet join the one before, as a list's next item does
const PLAIN = /^[\p{L}\p{N} ,.'’"?!;-]*$/u;

let batch = null;

export class MarkdownView {
  element = element("div", { class: "markdown", dir: "auto" });
  #text = "";
  #isUnfinished = false;
  #shown = [];
  #rendered = { text: "", blocks: [], isFinal: false };
  #settled = { length: 0, count: 0 }; // the start of the text that cannot change, and its blocks
  #isRendering = false;
  #timer = null;
  #readyAt = 0;
  #retryAt = 0;

  show(text, isUnfinished = false) {
    if (!text.startsWith(this.#rendered.text)) {
      this.#rendered = { text: "", blocks: [], isFinal: false };
      this.#settled = { length: 0, count: 0 };
    }
    [this.#text, this.#isUnfinished] = [text, isUnfinished];
    const tail = text.slice(this.#rendered.text.length);
    const [blocks, tag] = this.#withTail(tail);
    patch(this.element, this.#shown, blocks);
    this.#shown = blocks;
    if (this.#isRendering) return;
    if (!isUnfinished) {
      clearTimeout(this.#timer);
      this.#timer = null;
      const isBehind = text.trim() && (tail.trim() || !this.#rendered.isFinal);
      if (isBehind && performance.now() >= this.#retryAt) this.#render();
    } else if (tail.trim() && (tag === "pre" ? /[`~]/.test(tail) : !tag || tag === "table" || !PLAIN.test(tail))) {
      this.#timer ??= setTimeout(() => this.#render(), this.#readyAt - performance.now());
    }
  }

  #withTail(tail) {
    const { text, blocks } = this.#rendered;
    if (!tail.trim()) return [blocks, ""];
    // A fence most likely closes its block, and the next rendering will tell.
    return /(```|~~~)$/.test(text) ? [[...blocks, ["p", {}, [tail.trim()]]], ""] : withTail(blocks, tail);
  }

  async #render() {
    const [text, isFinal, started] = [this.#text.trimEnd(), !this.#isUnfinished, performance.now()];
    // The whole text has the last word, since a formula may reach back over a settled block.
    const { length, count } = isFinal ? { length: 0, count: 0 } : this.#settled;
    [this.#isRendering, this.#timer] = [true, null];
    const open = text.slice(length);
    const rendering = isFinal ? renderInBatch(open) : renderMarkdown([open], true).then(([rendered]) => rendered);
    // Without the server the text is shown as it is, until it is shown again.
    const asItIs = (error) => ({ blocks: [["p", {}, [open]]], starts: [], mayRetry: !isTooHard(error) });
    const { blocks, starts, mayRetry } = await rendering.catch(asItIs);
    if (mayRetry && isFinal) this.#retryAt = performance.now() + MAX_PAUSE_MS;
    this.#isRendering = false;
    const pause = Math.min(PAUSE_PER_RENDERING * (performance.now() - started), MAX_PAUSE_MS);
    this.#readyAt = performance.now() + Math.max(pause, MIN_PAUSE_MS);
    if (this.#text.startsWith(text)) {
      const kept = Math.max(starts.length - OPEN_BLOCKS, 0);
      const lines = open.split(/(?<=\n|\r(?!\n))/).slice(0, kept && starts[kept]);
      const settled = this.#rendered.blocks.slice(0, count);
      this.#rendered = { text, blocks: [...settled, ...blocks], isFinal: isFinal && !mayRetry };
      this.#settled = { length: length + lines.join("").length, count: count + kept };
    }
    this.show(this.#text, this.#isUnfinished);
  }
}

/** Renders a finished text together with the others that are asked for now, as when a chat is opened. */
function renderInBatch(text) {
  if (!batch || batch.size + text.length > BATCH_CHARACTERS || batch.texts.length === BATCH_TEXTS) {
    const started = (batch = { texts: [], size: 0 });
    started.rendered = Promise.resolve().then(() => {
      if (batch === started) batch = null;
      return renderMarkdown(started.texts, false);
    });
  }
  batch.size += text.length;
  const index = batch.texts.push(text) - 1;
  const { texts, rendered } = batch;
  const alone = async (error) => {
    if (texts.length === 1 || !isTooHard(error)) throw error;
    return (await renderMarkdown([text], false))[0];
  };
  return rendered.then((all) => all[index], alone);
}

const isTooHard = ({ code, field }) => code === "not_rendered" || field === "texts";
