// The images that go with the next message: chosen, pasted or dropped.

import { byId, element } from "./dom.js";

const THUMBNAIL_PIXELS = 256;

export class Images {
  #tray = byId("images");
  #held = [];
  #reading = Promise.resolve();

  constructor(onError) {
    const picker = byId("picker");
    const add = (files) => {
      for (const file of files) {
        this.#reading = this.#reading.then(async () => this.#hold(await read(file))).catch(onError);
      }
    };
    const receive = (event, { files }) => {
      if (!files.length) return;
      event.preventDefault();
      add(files);
    };
    byId("attach").addEventListener("click", () => picker.click());
    picker.addEventListener("change", () => {
      add(picker.files);
      picker.value = "";
    });
    // Office programs copy text together with an image of it.
    byId("message").addEventListener("paste", (event) => {
      if (!event.clipboardData.types.includes("text/plain")) receive(event, event.clipboardData);
    });
    document.addEventListener("dragover", (event) => event.dataTransfer.types.includes("Files") && event.preventDefault());
    document.addEventListener("drop", (event) => receive(event, event.dataTransfer));
  }

  /** Resolves once every file so far has been read. */
  get ready() {
    return this.#reading;
  }

  take() {
    this.#tray.replaceChildren();
    return this.#held.splice(0);
  }

  restore(images) {
    for (const image of [...images, ...this.take()]) this.#hold(image);
  }

  #hold(image) {
    const button = element("button", { type: "button", title: "Remove", "aria-label": `Remove ${image.name}` }, [
      image.thumbnail,
    ]);
    button.addEventListener("click", () => {
      this.#held = this.#held.filter((other) => other !== image);
      button.remove();
    });
    this.#held.push(image);
    this.#tray.append(button);
  }
}

/** The thumbnail is a canvas, since the page may load no data URL. */
async function read(file) {
  const bitmap = await createImageBitmap(file).catch(() => {
    throw new Error(`${file.name} is no image that this browser can read.`);
  });
  const scale = Math.min(THUMBNAIL_PIXELS / Math.max(bitmap.width, bitmap.height), 1);
  const [width, height] = [bitmap.width, bitmap.height].map((side) => Math.ceil(side * scale));
  const thumbnail = element("canvas", { width, height, role: "img", "aria-label": file.name });
  thumbnail.getContext("2d").drawImage(bitmap, 0, 0, width, height);
  bitmap.close();
  const url = await new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result);
    reader.onerror = () => reject(reader.error);
    reader.readAsDataURL(file);
  });
  return { name: file.name, url, thumbnail };
}
