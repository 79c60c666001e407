// One chat in this tab. A change shows at once, and is then replayed on the stored record, which another tab may have
// changed meanwhile. Changes that could not be saved are kept, and tried again.

import { newRecord } from "./records.js";
import { deleteChat, onStoreChange, readChat, readFiles, updateChat } from "./store.js";

/** The chats that have changes which are not stored yet, by id. */
export const unsaved = new Map();
// An offer to undo may hold on to a chat, and two objects for one would each lack the other's files.
const opened = new Map();

export class Chat extends EventTarget {
  hasFailed = false; // to be saved
  #stored;
  #changes = new Map();
  #saving = Promise.resolve();
  #savedDraft;

  /** `files` holds the contents of the chat's files, by their ids. */
  constructor(record, files = new Map()) {
    super();
    this.id = record.id;
    this.#stored = record;
    this.#savedDraft = record.draft.text;
    this.record = structuredClone(record);
    this.files = files;
    opened.set(this.id, new WeakRef(this));
  }

  /** Returns the chat with this id, or a new one with the model and the settings of `like`. */
  static async open(id, like) {
    await opened.get(id)?.deref()?.refresh();
    const record = await readChat(id).catch(() => null);
    const files = record ? await readFiles(id) : new Map();
    return opened.get(id)?.deref() ?? new Chat(record ?? newRecord(id, like), files);
  }

  /** Applies `edit` to the record. It replaces an unsaved edit with the same `key`. */
  change(edit, key = Symbol()) {
    this.#changes.delete(key);
    this.#changes.set(key, edit);
    edit(this.record);
    unsaved.set(this.id, this);
    opened.set(this.id, new WeakRef(this));
    this.dispatchEvent(new CustomEvent("change", { detail: key }));
    this.save();
  }

  /** Replaces the draft's text. If another tab has saved a different one in the meantime, both are kept. */
  writeDraft(text) {
    this.change((record) => {
      const other = record.draft.text;
      const conflicts = record !== this.record && other !== this.#savedDraft && !text.includes(other);
      record.draft.text = conflicts ? `${other}\n\n${text}`.trim() : text;
    }, "draft");
  }

  /** Resolves once the changes so far are stored, or have failed to be. */
  save() {
    return this.#inTurn(async () => {
      const changes = new Map(this.#changes);
      if (!changes.size) return;
      const replay = (stored) => this.#withChanges(stored ?? this.#stored, changes);
      const stored = await updateChat(this.id, replay, this.files);
      for (const [key, edit] of changes) if (this.#changes.get(key) === edit) this.#changes.delete(key);
      if (!this.#changes.size) unsaved.delete(this.id);
      // The next draft was typed over ours. So whatever another tab added to that is still to be kept.
      const isOurs = changes.has("draft") && stored.draft.text === this.#withChanges(this.#stored, changes).draft.text;
      if (isOurs || !this.#changes.has("draft")) this.#savedDraft = stored.draft.text;
      this.hasFailed = false;
      this.#adopt(stored);
      this.dispatchEvent(new Event("saved"));
    });
  }

  /** Takes in another tab's changes. If that deleted the chat, it stays here, and the next change stores it again. */
  refresh() {
    return this.#inTurn(async () => {
      const stored = await readChat(this.id);
      if (!stored) return this.dispatchEvent(new Event("deleted"));
      const named = [stored.draft, ...stored.messages].flatMap(({ files }) => files);
      if (named.some(({ id }) => !this.files.has(id))) {
        for (const [id, content] of await readFiles(this.id)) this.files.set(id, content);
      }
      if (!this.#changes.has("draft")) this.#savedDraft = stored.draft.text;
      this.#adopt(stored);
    });
  }

  /** Deletes it from the store. It stays whole in memory, so any change brings it back. */
  async delete() {
    await this.#saving;
    this.#stored = structuredClone(this.record);
    this.#savedDraft = this.record.draft.text;
    this.#changes.clear();
    unsaved.delete(this.id);
    opened.delete(this.id);
    await deleteChat(this.id).catch(() => {}); // then there is no store to delete from
    for (const chat of unsaved.values()) chat.save(); // there may be room for them now
  }

  #inTurn(work) {
    const report = (error) => {
      this.hasFailed = true;
      this.dispatchEvent(new CustomEvent("failure", { detail: error }));
    };
    return (this.#saving = this.#saving.then(work).catch(report));
  }

  #withChanges(base, changes) {
    const record = structuredClone(base);
    for (const edit of changes.values()) edit(record);
    return record;
  }

  #adopt(stored) {
    const before = JSON.stringify(this.record);
    this.#stored = stored;
    this.record = structuredClone(stored);
    for (const edit of this.#changes.values()) edit(this.record);
    if (JSON.stringify(this.record) !== before) this.dispatchEvent(new Event("change"));
  }
}

// Another tab may have made room.
onStoreChange((id, isForeign) => isForeign && !unsaved.has(id) && unsaved.forEach((chat) => chat.save()));
