// The settings panel. The API key belongs to the tab, and the rest to the chat.

import { RequestError, useKey } from "./api.js";
import { byId } from "./dom.js";
import { settingsPanel } from "./panels.js";

const KEY_ITEM = "tokenmill.api_key";

export class Settings {
  #fields = [...byId("settings").querySelectorAll("[name]")];
  #key = byId("api_key");
  #chat = null;

  constructor(onKeyChange) {
    byId("settings").addEventListener("input", ({ target }) => target.removeAttribute("aria-invalid"));
    for (const field of this.#fields) {
      field.addEventListener("input", () => {
        const { name, value } = field;
        this.#chat.change(({ settings }) => (settings[name] = value), `setting ${name}`);
      });
    }
    this.#key.value = withStorage((storage) => storage.getItem(KEY_ITEM)) ?? "";
    useKey(this.#key.value);
    this.#key.addEventListener("input", () => {
      useKey(this.#key.value.trim());
      withStorage((storage) => storage.setItem(KEY_ITEM, this.#key.value.trim()));
    });
    this.#key.addEventListener("change", onKeyChange);
  }

  show(chat) {
    this.#chat = chat;
    for (const field of this.#fields) {
      const value = chat.record.settings[field.name] ?? "";
      if (field.value !== value) field.value = value;
    }
  }

  /** Returns a request's sampling fields. Blank ones are left out, so that the model's defaults apply. */
  samplingOf({ settings }) {
    const fields = {};
    // Ranges are the server's to check: its message names the field and the limits.
    for (const { name } of this.#fields.filter((field) => field.name !== "system")) {
      const text = (settings[name] ?? "").trim().replace(/(?<=^-?0?),|,(?=\d\d?$)/, "."); // a decimal comma
      if (!text) continue;
      if (!Number.isFinite(Number(text))) throw new RequestError(`${name} must be a number, or blank.`, name);
      fields[name] = /^-?\d+$/.test(text) ? BigInt(text) : Number(text);
    }
    return fields;
  }

  /** Leads the user to the setting that an error names, if there is one. */
  pointAt(name) {
    const field = name === "api_key" ? this.#key : this.#fields.find((candidate) => candidate.name === name);
    if (!field) return;
    settingsPanel.show(true);
    field.setAttribute("aria-invalid", "true");
    field.focus();
  }

  clearMarks() {
    for (const field of [this.#key, ...this.#fields]) field.removeAttribute("aria-invalid");
  }
}

/** A browser that blocks storage throws, and then the key is not kept at all. */
function withStorage(use) {
  try {
    return use(sessionStorage);
  } catch {
    return null;
  }
}
