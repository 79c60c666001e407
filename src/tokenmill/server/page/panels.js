// The list of chats and the settings. Each lies beside the conversation on a wide screen, and over it on a narrow one.

import { byId } from "./dom.js";

const panels = [];

class Panel {
  #panel;
  #toggle;
  #wide;

  constructor(name, query) {
    [this.#panel, this.#toggle, this.#wide] = [byId(name), byId(`toggle-${name}`), matchMedia(query)];
    this.#wide.addEventListener("change", () => this.show(this.#wide.matches));
    this.#toggle.addEventListener("click", () => {
      this.show(this.#panel.hidden);
      if (!this.#panel.hidden) this.#panel.focus();
    });
    this.#panel.addEventListener("keydown", ({ key, defaultPrevented }) => {
      if (key !== "Escape" || defaultPrevented || !this.covers) return;
      this.show(false);
      this.#toggle.focus();
    });
    panels.push(this);
    this.show(this.#wide.matches);
  }

  get covers() {
    return !this.#panel.hidden && !this.#wide.matches;
  }

  show(isOpen) {
    if (isOpen && !this.#wide.matches) uncoverChat();
    this.#panel.hidden = !isOpen;
    this.#toggle.setAttribute("aria-expanded", isOpen);
    byId("viewport").inert = panels.some((panel) => panel.covers);
  }
}

export const chatsPanel = new Panel("chats", "(width >= 56rem)");
export const settingsPanel = new Panel("settings", "(width >= 76rem)");

export function uncoverChat() {
  for (const panel of panels) if (panel.covers) panel.show(false);
}
