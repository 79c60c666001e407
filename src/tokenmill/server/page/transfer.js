// Exports chats to a file, and imports them from one. Nothing in a file is taken on trust.

import { element } from "./dom.js";
import { newId, newMessage, newRecord } from "./records.js";
import { readChat, updateChat, VERSION } from "./store.js";

const FORMAT = "tokenmill-chats";
const MAX_BYTES = 500e6;
const IMAGE = /^data:image\/(png|jpeg|webp);base64,/;

export function exportChats(chats, name) {
  const entries = chats.map(({ record, files }) => {
    const named = [record.draft, ...record.messages].flatMap((holder) => holder.files);
    return JSON.stringify({ ...record, files: Object.fromEntries(named.map(({ id }) => [id, files.get(id)])) });
  });
  const head = `{"format":"${FORMAT}","version":${VERSION},"chats":[\n`;
  const parts = [head, ...entries.map((entry, i) => (i ? `,\n${entry}` : entry))];
  const href = URL.createObjectURL(new Blob([...parts, "\n]}\n"], { type: "application/json" }));
  element("a", { href, download: `${name.replace(/[^\p{L}\p{N}]+/gu, "-").slice(0, 60)}.json` }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}

/** Stores a file's chats, and returns how many were new. One that differs from a stored chat becomes a copy. */
export async function importChats(file) {
  const fail = (problem) => {
    throw new Error(`${file.name} ${problem}.`);
  };
  if (file.size > MAX_BYTES) fail("is over 500 MB. Export the chats one by one");
  const exported = await file.text().then(JSON.parse).catch(() => fail("is not JSON. Choose an exported file"));
  if (exported?.format !== FORMAT || !Array.isArray(exported.chats)) fail("holds no chats that this page exported");
  if (!(exported.version <= VERSION)) fail("comes from a newer tokenmill. Upgrade to import it");
  const chats = exported.chats.map(readEntry);
  const damaged = chats.findIndex((chat) => !chat);
  if (damaged >= 0) fail(`is damaged in chat ${damaged + 1}, so none was imported`);
  let count = 0;
  for (const { record, files } of chats) {
    const stored = await readChat(record.id);
    if (JSON.stringify(stored) === JSON.stringify(record)) continue;
    const id = stored ? newId() : record.id;
    await updateChat(id, () => ({ ...record, id }), files);
    count++;
  }
  return count;
}

/** Returns a record with only the fields that we know, and its files. It returns null if any has the wrong type. */
function readEntry(entry) {
  try {
    const record = shapedLike(newRecord(""), entry);
    record.draft = shapedLike(newRecord("").draft, record.draft);
    record.messages = record.messages.map((message) => shapedLike(newMessage(), message));
    const ids = new Set(record.messages.map(({ id }) => id));
    const files = new Map();
    for (const holder of [record.draft, ...record.messages]) {
      holder.files = holder.files.map((file) => shapedLike({ id: "", name: "", kind: "" }, file));
      for (const { id, kind } of holder.files) {
        // Any other address would make the server fetch it.
        if (kind === "text" ? typeof entry.files[id] !== "string" : !IMAGE.test(entry.files[id])) return null;
        files.set(id, String(entry.files[id]));
      }
    }
    const isSound =
      /^\w+$/.test(record.id) &&
      ids.size === record.messages.length &&
      !ids.has("") &&
      record.messages.every(({ role }) => role === "user" || role === "assistant") &&
      Object.values(record.settings).every((value) => typeof value === "string");
    return isSound ? { record, files } : null;
  } catch {
    return null;
  }
}

function shapedLike(model, value) {
  const typeOf = (item) => (Array.isArray(item) ? "array" : item === null ? "null" : typeof item);
  const fields = Object.keys(model).map((key) => {
    if (typeOf(value[key]) !== typeOf(model[key])) throw new TypeError(key);
    return [key, value[key]];
  });
  return Object.fromEntries(fields);
}
