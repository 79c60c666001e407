// The message box with its Send and Stop buttons.

import { byId } from "./dom.js";
import { Images } from "./images.js";

// Safari ends a composition before the Enter that confirms it, and only this key code tells.
const IME_KEY_CODE = 229;

export class Composer {
  #box = byId("message");
  #send = byId("send");
  #stop = byId("stop");
  #images;

  constructor({ onSend, onStop, onError }) {
    this.#images = new Images(onError);
    const send = async () => {
      await this.#images.ready;
      if (this.#send.hidden) return;
      const [text, images] = [this.#box.value, this.#images.take()];
      if (!text.trim() && !images.length) return;
      this.#write("");
      this.focus();
      onSend({ text, images });
    };
    this.#send.addEventListener("click", send);
    // The second click of a double click on Send lands here.
    this.#stop.addEventListener("click", ({ detail: clicks }) => clicks < 2 && onStop());
    this.#box.addEventListener("input", () => this.#fit());
    this.#box.addEventListener("keydown", (event) => {
      if (event.key !== "Enter" || event.shiftKey || event.isComposing || event.keyCode === IME_KEY_CODE) return;
      event.preventDefault();
      send();
    });
  }

  set busy(busy) {
    if (document.activeElement === this.#stop) this.focus();
    this.#send.hidden = busy;
    this.#stop.hidden = !busy;
  }

  focus() {
    this.#box.focus();
  }

  /** Puts back a message that got no answer, ahead of anything typed since. */
  restore({ text, images }) {
    this.#images.restore(images);
    this.#write(this.#box.value ? `${text}\n\n${this.#box.value}` : text);
  }

  #write(text) {
    this.#box.value = text;
    this.#fit();
  }

  #fit() {
    this.#box.style.height = "auto";
    this.#box.style.height = `${this.#box.scrollHeight}px`;
  }
}
