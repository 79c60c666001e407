// The settings panel and the model picker.

import { listModels, RequestError } from "./api.js";
import { byId, element } from "./dom.js";

const KEY_ITEM = "tokenmill.api_key";

export class Settings {
  #panel = byId("settings");
  #toggle = byId("toggle-settings");
  #picker = byId("model");
  #key = byId("api_key");
  #wide = matchMedia("(width >= 56rem)");

  constructor(onKeyChange) {
    // The panel covers the chat on a narrow screen, so there it starts closed.
    this.#show(this.#wide.matches);
    this.#wide.addEventListener("change", () => this.#show(this.#wide.matches));
    this.#toggle.addEventListener("click", () => this.#show(this.#panel.hidden));
    this.#panel.addEventListener("input", ({ target }) => target.removeAttribute("aria-invalid"));

    this.#key.value = withStorage((storage) => storage.getItem(KEY_ITEM)) ?? "";
    this.#key.addEventListener("input", () => withStorage((storage) => storage.setItem(KEY_ITEM, this.key)));
    this.#key.addEventListener("change", onKeyChange);
  }

  get key() {
    return this.#key.value.trim();
  }

  get model() {
    return this.#picker.value;
  }

  async loadModels() {
    const names = await listModels(this.key);
    const chosen = this.model;
    this.#picker.replaceChildren(...names.map((name) => element("option", { value: name }, [name])));
    if (names.includes(chosen)) this.#picker.value = chosen;
  }

  /** The fields of a chat request. Blank settings are left out, so that the model's defaults apply. */
  requestFor(messages) {
    const system = byId("system").value;
    const fields = {
      model: this.model,
      messages: system.trim() ? [{ role: "system", content: system }, ...messages] : messages,
    };
    // Ranges are the server's to check: its message names the field and the limits.
    for (const { id, value, validity } of this.#panel.querySelectorAll("input[type=number]")) {
      if (validity.badInput) throw new RequestError(`${id} must be a number, or blank.`, id);
      if (value) fields[id] = /^-?\d+$/.test(value) ? BigInt(value) : Number(value);
    }
    return fields;
  }

  /** Leads the user to the setting that an error names, if there is one. */
  pointAt(field) {
    const input = [...this.#panel.querySelectorAll("input")].find(({ id }) => id === field);
    if (!input) return;
    this.#show(true);
    input.setAttribute("aria-invalid", "true");
    input.focus();
  }

  uncoverChat() {
    if (!this.#wide.matches) this.#show(false);
  }

  clearMarks() {
    for (const input of this.#panel.querySelectorAll("[aria-invalid]")) input.removeAttribute("aria-invalid");
  }

  #show(open) {
    this.#panel.hidden = !open;
    this.#toggle.setAttribute("aria-expanded", open);
  }
}

/** The key is kept for this tab only. A browser that blocks storage throws, and then it is not kept at all. */
function withStorage(use) {
  try {
    return use(sessionStorage);
  } catch {
    return null;
  }
}
