// One question or answer on the page, with its buttons.

import { attachmentView } from "./attachments.js";
import { arrange, button, copyButton, element, fitHeight, formatCount, isSubmit, setText } from "./dom.js";
import { MarkdownView } from "./markdown-view.js";

const ENDINGS = {
  length: "Reached the token limit",
  context: "The context is full",
  stopped: "Stopped",
  interrupted: "Interrupted",
  edited: "Edited",
  "": "Unfinished",
};

class MessageView {
  message;
  body = element("div");
  facts = element("span", { class: "facts" });
  #footer = element("footer");
  #editor = null;
  #versions = [];
  #position = element("span");
  #switcher;

  /** `actions` has a function for each button, which gets the message. */
  constructor(label, className, actions) {
    this.actions = actions;
    this.element = element("article", { class: className, "aria-label": label }, [this.body, this.#footer]);
    const step = (by) => () => {
      const other = this.#versions[this.#versions.findIndex(({ id }) => id === this.message.id) + by];
      if (other) actions.choose(other);
    };
    const [previous, next] = [button("‹", step(-1), "Previous version"), button("›", step(1), "Next version")];
    this.#switcher = element("span", { class: "versions" }, [previous, this.#position, next]);
    this.copyButton = copyButton(() => this.message.content, `Copy ${label.toLowerCase()}`);
    this.editButton = button("Edit", () => this.#edit(), `Edit ${label.toLowerCase()}`);
  }

  get isEditing() {
    return Boolean(this.#editor);
  }

  showFooter(versions, parts) {
    this.#versions = versions;
    const place = versions.findIndex(({ id }) => id === this.message.id);
    setText(this.#position, `${place + 1} of ${versions.length}`);
    // They stay focusable, so that the keyboard can go back the other way.
    this.#switcher.firstChild.setAttribute("aria-disabled", place === 0);
    this.#switcher.lastChild.setAttribute("aria-disabled", place === versions.length - 1);
    arrange(this.#footer, [versions.length > 1 && this.#switcher, ...parts].filter(Boolean));
  }

  #edit() {
    const { message } = this;
    const box = element("textarea", { "aria-label": "New text", dir: "auto" }, [message.content]);
    const close = () => {
      this.#editor.remove();
      this.#editor = null;
      this.body.hidden = this.#footer.hidden = false;
      this.editButton.focus();
    };
    const save = () => (box.value.trim() || message.files.length) && this.actions.edit(message, box.value) && close();
    box.addEventListener("input", () => fitHeight(box));
    box.addEventListener("keydown", (event) => {
      if (event.key === "Escape") close();
      if (!isSubmit(event) || matchMedia("(pointer: coarse)").matches) return;
      event.preventDefault();
      save();
    });
    const buttons = [button("Cancel", close), button(message.role === "user" ? "Save and send" : "Save", save)];
    this.#editor = this.element.appendChild(element("div", { class: "editor" }, [box, ...buttons]));
    this.body.hidden = this.#footer.hidden = true;
    fitHeight(box);
    box.focus();
  }
}

export class QuestionView extends MessageView {
  #delete = button("Delete", () => this.actions.deleteTurn(this.message), "Delete this turn");
  #answer = button("Answer", () => this.actions.answer(this.message), "Answer this message");

  constructor(actions) {
    super("Your message", "question", actions);
    this.body.dir = "auto";
  }

  show({ message, versions }, { files, isBusy, isLast }) {
    if (message.id !== this.message?.id) {
      const attached = message.files.map((file) => attachmentView(file, files.get(file.id)));
      this.body.replaceChildren(element("div", { class: "files" }, attached), message.content);
    }
    this.message = message;
    this.showFooter(versions, isBusy ? [] : [this.copyButton, this.editButton, this.#delete, isLast && this.#answer]);
  }
}

export class AnswerView extends MessageView {
  #content = new MarkdownView();
  #raw = element("pre", { class: "raw", hidden: "" });
  #reasoning = new MarkdownView();
  #summary = element("summary");
  #details = element("details", { class: "reasoning" }, [this.#summary, this.#reasoning.element]);
  #rawButton = button("Raw", () => this.#toggleRaw(), "Raw text");
  #regenerate = button("Regenerate", () => this.actions.regenerate(this.message));
  #continue = button("Continue", () => this.actions.continue(this.message));
  #isLive = false;

  constructor(actions) {
    super("Answer", "answer", actions);
    this.body.append(this.#details, this.#content.element, this.#raw);
    this.#rawButton.setAttribute("aria-pressed", false);
    this.#details.addEventListener("toggle", () => this.showText(this.message));
  }

  show({ message, versions }, { live, isBusy }) {
    this.#isLive = message.id === live?.id;
    this.showText(this.#isLive ? live : message);
    const { model, ending, tokens, rate, content } = this.message;
    const count = tokens && `${formatCount(tokens)} ${tokens === 1 ? "token" : "tokens"}`;
    const facts = [model, ENDINGS[ending], count, rate && `${rate.toFixed(1)} tokens/s`];
    setText(this.facts, this.#isLive ? model : facts.filter(Boolean).join(" · "));
    this.element.setAttribute("aria-busy", this.#isLive);
    const changes = isBusy ? [] : [this.editButton, this.#regenerate, ending !== "stop" && content && this.#continue];
    this.showFooter(versions, this.#isLive ? [this.facts] : [this.copyButton, this.#rawButton, ...changes, this.facts]);
  }

  showText(message) {
    const { content, reasoning } = (this.message = message);
    const isThinking = this.#isLive && !content;
    setText(this.#summary, isThinking ? "Reasoning…" : "Reasoning");
    this.#details.hidden = !reasoning;
    // What cannot be seen is not rendered.
    this.#reasoning.show(this.#details.open ? reasoning : "", isThinking);
    if (this.#raw.hidden) this.#content.show(content, this.#isLive);
    else setText(this.#raw, content);
  }

  #toggleRaw() {
    [this.#content.element.hidden, this.#raw.hidden] = [this.#raw.hidden, !this.#raw.hidden];
    this.#rawButton.setAttribute("aria-pressed", !this.#raw.hidden);
    this.showText(this.message);
  }
}
