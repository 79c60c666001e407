// The model picker, which follows the server's list while the page is in view.

import { listModels } from "./api.js";
import { arrange, byId, element } from "./dom.js";
import { dismiss, showAlert } from "./notices.js";

const POLL_MS = 5000;
const LOADING_POLL_MS = 1000;

export class ModelPicker {
  /** "waiting" until an answer's first token, when a model may be loading, and then "generating". */
  activity = "idle";
  #select = byId("model");
  #models = [];
  #chat = null;
  #onChange;
  #onKeyError;
  #askedAt = 0;
  #needsKey = false;

  constructor({ onChange, onKeyError }) {
    [this.#onChange, this.#onKeyError] = [onChange, onKeyError];
    this.#select.addEventListener("change", () => this.choose(this.#select.value));
    setInterval(() => this.#poll(), LOADING_POLL_MS);
  }

  /** Returns the model that answers in a chat: its own if the server has that, or else one that it has. */
  modelOf({ model: name }) {
    const models = this.#models;
    return models.find(({ id }) => id === name) ?? models.find(({ status }) => status === "loaded") ?? models[0];
  }

  choose(name) {
    this.#chat.change((record) => (record.model = name), "model");
  }

  show(chat) {
    this.#chat = chat;
    const options = this.#models.map(({ id, status }) => {
      const option = [...this.#select.options].find(({ value }) => value === id) ?? element("option", { value: id });
      const text = status === "unloaded" ? id : `${id} · ${status}`;
      if (option.text !== text) option.text = text;
      return option;
    });
    arrange(this.#select, options.length ? options : [element("option", { value: "" }, ["No model"])]);
    const chosen = this.modelOf(chat.record)?.id ?? "";
    if (this.#select.value !== chosen) this.#select.value = chosen;
  }

  /** Asks for the list, and throws if there is none to be had. */
  async refresh() {
    this.#askedAt = Infinity;
    try {
      this.#models = await listModels();
    } finally {
      this.#askedAt = Date.now();
    }
    this.#needsKey = false;
    dismiss("server");
    this.#onChange();
  }

  /** Asks for the list, and reports any failure. */
  async update() {
    await this.refresh().catch((error) => {
      this.#needsKey = error.field === "api_key";
      if (this.#needsKey) this.#onKeyError(error);
      else if (this.activity === "idle") showAlert("server", error.message);
    });
  }

  #poll() {
    // On demand, a list reads the disk, which would slow the answer.
    if (document.hidden || this.#needsKey || this.activity === "generating") return;
    const model = this.#chat && this.modelOf(this.#chat.record);
    const mayLoad = model?.status === "loading" || (this.activity === "waiting" && model?.status !== "loaded");
    if (Date.now() - this.#askedAt >= (mayLoad ? LOADING_POLL_MS / 2 : POLL_MS)) this.update();
  }
}
