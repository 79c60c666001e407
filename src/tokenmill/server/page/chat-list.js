// The list of chats, with its search, and the buttons that rename, delete, export and import them.

import { unsaved } from "./chat-state.js";
import { arrange, button, byId, element, isSubmit } from "./dom.js";
import { dismiss, showAlert, showNotice } from "./notices.js";
import { isBlank, titleOf } from "./records.js";
import { deleteChat, onStoreChange, readChat, readChats } from "./store.js";
import { exportChats, importChats } from "./transfer.js";

const BLANK_LIFE_MS = 7 * 24 * 3600 * 1000;
const SHOW_MS = 100;

export class ChatList {
  #records = new Map();
  #rows = new Map();
  #search = byId("search");
  #current = "";
  #showing = null;
  #page;

  /** `page` has functions to get the `chatOf` an id, and to act `beforeDelete`. */
  constructor(page) {
    this.#page = page;
    this.#search.addEventListener("input", () => this.show());
    onStoreChange(async (id) => {
      const record = await readChat(id);
      if (record) this.#records.set(id, record);
      else this.#records.delete(id);
      // An import stores many chats in a row.
      this.#showing ??= setTimeout(() => this.show(), SHOW_MS);
    });
    byId("export").addEventListener("click", () => this.#export(this.#listed(), "tokenmill chats"));
    byId("import").addEventListener("click", () => byId("import-picker").click());
    byId("import-picker").addEventListener("change", ({ target }) => {
      for (const file of target.files) this.#import(file);
      target.value = "";
    });
  }

  /** Reads the store, and returns the chat that was used last, if there is one. */
  async load() {
    const records = await readChats().catch(({ message }) => (showAlert("storage", message), []));
    for (const record of records) this.#records.set(record.id, record);
    const [latest, ...others] = records.sort((a, b) => b.updated - a.updated);
    // A blank chat holds only settings.
    for (const other of others) if (isBlank(other) && other.updated < Date.now() - BLANK_LIFE_MS) deleteChat(other.id);
    return latest;
  }

  show(current = this.#current) {
    clearTimeout(this.#showing);
    [this.#current, this.#showing] = [current, null];
    const words = this.#search.value.toLowerCase().split(/\s+/).filter(Boolean);
    const found = this.#listed().filter((record) => words.every((word) => mentions(record, word)));
    this.#rows = new Map(found.map(({ id }) => [id, this.#rows.get(id) ?? this.#row(id)]));
    for (const record of found) this.#rows.get(record.id).show(titleOf(record), record.id === current);
    arrange(byId("chat-list"), [...this.#rows.values()].map((row) => row.element));
    byId("no-chats").hidden = found.length > 0;
    byId("no-chats").textContent = words.length ? "No chat has these words." : "Your chats are kept in this browser.";
  }

  #listed() {
    const records = new Map([...this.#records, ...[...unsaved].map(([id, chat]) => [id, chat.record])]);
    return [...records.values()].filter((record) => !isBlank(record)).sort((a, b) => b.updated - a.updated);
  }

  #row(id) {
    return new Row(id, {
      rename: async (title) => (await this.#page.chatOf(id)).change((record) => (record.title = title), "title"),
      export: (title) => this.#export([{ id }], title),
      delete: (title) => this.#delete(id, title),
    });
  }

  async #delete(id, title) {
    const chat = await this.#page.chatOf(id);
    const afterUndo = await this.#page.beforeDelete(chat);
    await chat.delete();
    this.#records.delete(id);
    this.show();
    const undo = () => {
      chat.change(() => {});
      afterUndo();
    };
    showNotice("undo", `Deleted “${title}”.`, { Undo: undo }).querySelector("button").focus();
  }

  async #export(records, name) {
    exportChats(await Promise.all(records.map(({ id }) => this.#page.chatOf(id))), name);
  }

  async #import(file) {
    dismiss("file");
    try {
      const count = await importChats(file);
      const chats = count === 1 ? "1 chat" : `${count} chats`;
      showNotice("file", count ? `Imported ${chats}.` : `All the chats in ${file.name} are here already.`);
    } catch ({ message }) {
      showAlert("file", message);
    }
  }
}

class Row {
  #title = null;
  #link;
  #buttons;

  constructor(id, actions) {
    this.#link = element("a", { href: `#${id}`, dir: "auto" });
    this.#buttons = {
      Rename: button("✎", () => this.#rename(actions.rename)),
      Export: button("↓", () => actions.export(this.#title)),
      Delete: button("×", () => actions.delete(this.#title)),
    };
    this.element = element("li", {}, [this.#link, ...Object.values(this.#buttons)]);
  }

  show(title, isCurrent) {
    if (this.#link.ariaCurrent !== (isCurrent ? "page" : null)) this.#link.ariaCurrent = isCurrent ? "page" : null;
    if (title === this.#title) return;
    this.#link.textContent = this.#title = title;
    for (const [verb, control] of Object.entries(this.#buttons)) {
      [control.title, control.ariaLabel] = [verb, `${verb} ${title}`];
    }
  }

  #rename(save) {
    const box = element("input", { "aria-label": "Title", value: this.#title, maxlength: 200 });
    let isCancelled = false;
    box.addEventListener("blur", () => {
      if (!isCancelled && box.value !== this.#title) save(box.value.trim());
      box.remove();
      this.#link.hidden = false;
    });
    box.addEventListener("keydown", (event) => {
      isCancelled = event.key === "Escape";
      if (!isCancelled && !isSubmit(event)) return;
      event.preventDefault();
      this.#buttons.Rename.focus();
    });
    this.#link.hidden = true;
    this.#link.after(box);
    box.focus();
    box.select();
  }
}

function mentions({ title, draft, messages }, word) {
  const names = [draft, ...messages].flatMap(({ files }) => files.map(({ name }) => name));
  const texts = [title, draft.text, ...names, ...messages.map(({ content }) => content)];
  return texts.some((text) => text.toLowerCase().includes(word));
}
