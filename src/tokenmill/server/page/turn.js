// One question and its answer on the page.

import { element } from "./dom.js";
import { MarkdownView } from "./markdown-view.js";

const MIN_PAUSE_MS = 30;
// Pausing this many times as long as drawing took bounds its share of the processor, however long the answer.
const PAUSE_PER_DRAW = 5;

export class Turn {
  content = "";
  #reasoning = "";
  #contentView = new MarkdownView();
  #reasoningView = new MarkdownView();
  #reasoningBlock = element("details", { class: "reasoning", hidden: "" }, [
    element("summary", {}, ["Reasoning"]),
    this.#reasoningView.element,
  ]);
  #answer = element("article", { class: "answer", "aria-label": "Answer", "aria-busy": "true" }, [
    this.#reasoningBlock,
    this.#contentView.element,
  ]);
  #timer = null;
  #pause = MIN_PAUSE_MS;

  constructor(question) {
    this.question = question;
    const asked = element("article", { class: "question", "aria-label": "Your message", dir: "auto" }, [question.text]);
    const thumbnails = question.images.map((image) => image.thumbnail);
    if (thumbnails.length) asked.prepend(element("div", { class: "images" }, thumbnails));
    this.element = element("div", { class: "turn" }, [asked, this.#answer]);
    this.#contentView.element.dir = "auto";
  }

  get isEmpty() {
    return !this.content && !this.#reasoning;
  }

  get asking() {
    const { text, images } = this.question;
    const parts = images.map(({ url }) => ({ type: "image_url", image_url: { url } }));
    return { role: "user", content: parts.length ? [...parts, { type: "text", text }] : text };
  }

  get messages() {
    return [this.asking, { role: "assistant", content: this.content }];
  }

  add(delta) {
    this.content += delta.content ?? "";
    this.#reasoning += delta.reasoning_content ?? "";
    this.#timer ??= setTimeout(() => this.#draw(true), this.#pause);
  }

  finish(notes) {
    clearTimeout(this.#timer);
    this.#draw(false);
    this.#answer.append(element("footer", {}, [notes.filter(Boolean).join(" · ")]));
    this.#answer.removeAttribute("aria-busy");
  }

  #draw(unfinished) {
    const started = performance.now();
    this.#reasoningBlock.hidden = !this.#reasoning;
    this.#reasoningView.show(this.#reasoning, unfinished && !this.content);
    this.#contentView.show(this.content, unfinished);
    // Measuring forces the layout now, where its cost is counted.
    this.#answer.getBoundingClientRect();
    this.#pause = Math.max(MIN_PAUSE_MS, PAUSE_PER_DRAW * (performance.now() - started));
    this.#timer = null;
  }
}
