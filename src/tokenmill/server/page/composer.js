// The message box, with its files and its Send and Stop buttons. What it holds is the chat's draft.

import { attachmentView, readAttachment } from "./attachments.js";
import { arrange, button, byId, fitHeight, isSubmit } from "./dom.js";
import { showAlert } from "./notices.js";

export class Composer {
  #box = byId("message");
  #send = byId("send");
  #stop = byId("stop");
  #chat = null;
  #chips = new Map();
  #reading = Promise.resolve();

  constructor({ onSend, onStop }) {
    const send = async () => {
      await this.#reading;
      if (!this.#send.hidden) onSend();
    };
    // The two buttons take each other's place, so the second click of a double click lands on the other.
    this.#send.addEventListener("click", ({ detail: clicks }) => clicks < 2 && send());
    this.#stop.addEventListener("click", ({ detail: clicks }) => clicks < 2 && onStop());
    this.#box.addEventListener("input", () => {
      this.#chat.writeDraft(this.#box.value);
      fitHeight(this.#box);
    });
    this.#box.addEventListener("keydown", (event) => {
      if (event.key === "Escape" && !event.isComposing) onStop();
      // A phone's keyboard has no other way to start a line.
      if (!isSubmit(event) || matchMedia("(pointer: coarse)").matches) return;
      event.preventDefault();
      send();
    });
    this.#acceptFiles();
  }

  show(chat, isBusy) {
    this.#chat = chat;
    const { text, files } = chat.record.draft;
    if (this.#box.value !== text) {
      this.#box.value = text;
      fitHeight(this.#box);
    }
    this.#chips = new Map(files.map((file) => [file.id, this.#chips.get(file.id) ?? this.#chip(file)]));
    arrange(byId("files"), [...this.#chips.values()]);
    if (document.activeElement === (isBusy ? this.#send : this.#stop)) this.focus();
    [this.#send.hidden, this.#stop.hidden] = [isBusy, !isBusy];
  }

  focus() {
    this.#box.focus();
  }

  #chip(file) {
    const remove = () => {
      this.#chat.change(({ draft }) => (draft.files = draft.files.filter(({ id }) => id !== file.id)));
      this.focus();
    };
    return button(attachmentView(file, this.#chat.files.get(file.id)), remove, `Remove ${file.name}`);
  }

  #acceptFiles() {
    const picker = byId("picker");
    const receive = (event, { files }) => {
      if (!files.length) return;
      event.preventDefault();
      this.#attach(files);
    };
    byId("attach").addEventListener("click", () => picker.click());
    picker.addEventListener("change", () => {
      this.#attach(picker.files);
      picker.value = "";
    });
    // Office programs copy text together with an image of it.
    this.#box.addEventListener("paste", (event) => {
      if (!event.clipboardData.types.includes("text/plain")) receive(event, event.clipboardData);
    });
    document.addEventListener("dragover", (event) => {
      if (event.dataTransfer.types.includes("Files")) event.preventDefault();
    });
    document.addEventListener("drop", (event) => receive(event, event.dataTransfer));
  }

  #attach(files) {
    const chat = this.#chat;
    for (const file of files) {
      const attach = async () => {
        const [entry, content] = await readAttachment(file);
        chat.files.set(entry.id, content);
        chat.change(({ draft }) => draft.files.push(entry));
      };
      this.#reading = this.#reading.then(attach).catch(({ message }) => showAlert("file", message));
    }
  }
}
