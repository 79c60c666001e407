// Reads the files that go with a message, and shows them.

import { element } from "./dom.js";
import { newId } from "./records.js";

const MAX_SIDE = 1536; // few vision models see more
const MAX_IMAGE_BYTES = 2 ** 20;
const MAX_TEXT_BYTES = 4 * 2 ** 20;
const SENT_AS_THEY_ARE = ["image/png", "image/jpeg", "image/webp"];

/** Returns the file's entry for a message, and its content: text, or an image's data URL. */
export async function readAttachment(file) {
  const kind = file.type.startsWith("image/") && file.type !== "image/svg+xml" ? "image" : "text";
  return [{ id: newId(), name: file.name, kind }, await (kind === "image" ? readImage : readText)(file)];
}

export function attachmentView({ name, kind }, content = "") {
  if (kind === "image") return element("img", { src: content, alt: name });
  return element("span", { class: "file" }, [name]);
}

async function readText(file) {
  if (file.size > MAX_TEXT_BYTES) throw new Error(`${file.name} is over 4 MiB. Attach the part that matters.`);
  const bytes = new Uint8Array(await file.arrayBuffer());
  try {
    if (bytes.includes(0)) throw new TypeError(); // UTF-16, and many binary files, are valid UTF-8
    return new TextDecoder("utf-8", { fatal: true }).decode(bytes).replace(/\r\n/g, "\n");
  } catch {
    throw new Error(`${file.name} is neither an image nor UTF-8 text. If it is text, save it as UTF-8.`);
  }
}

async function readImage(file) {
  const bitmap = await createImageBitmap(file).catch(() => {
    throw new Error(`${file.name} is no image that this browser can read.`);
  });
  try {
    const scale = Math.min(MAX_SIDE / Math.max(bitmap.width, bitmap.height), 1);
    const isSmall = scale === 1 && file.size <= MAX_IMAGE_BYTES && SENT_AS_THEY_ARE.includes(file.type);
    return await dataUrlOf(isSmall ? file : await shrunk(bitmap, scale, file.type));
  } finally {
    bitmap.close();
  }
}

async function shrunk(bitmap, scale, type) {
  const [width, height] = [bitmap.width, bitmap.height].map((side) => Math.max(Math.round(side * scale), 1));
  const canvas = new OffscreenCanvas(width, height);
  const context = Object.assign(canvas.getContext("2d"), { fillStyle: "white", imageSmoothingQuality: "high" });
  context.fillRect(0, 0, width, height); // or JPEG would make what is transparent black
  context.drawImage(bitmap, 0, 0, width, height);
  // A screenshot's text stays sharp in PNG.
  const lossless = type === "image/png" && (await canvas.convertToBlob());
  return lossless?.size <= MAX_IMAGE_BYTES ? lossless : canvas.convertToBlob({ type: "image/jpeg", quality: 0.88 });
}

function dataUrlOf(blob) {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result);
    reader.onerror = () => reject(reader.error);
    reader.readAsDataURL(blob);
  });
}
