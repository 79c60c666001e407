// Keeps chats in the browser's IndexedDB, and tells other tabs of each change. A chat's files lie apart from its
// record, since that is written at every key press.

/** The version of the database and of exported files. Raise it, with a migration, when a record's meaning changes. */
export const VERSION = 1;

const channel = new BroadcastChannel("tokenmill");
const listeners = [];
let opening = null;

channel.addEventListener("message", ({ data: id }) => listeners.forEach((listen) => listen(id, true)));

/** Calls `listen` with the id of each chat that is saved or deleted, and whether another tab did it. */
export function onStoreChange(listen) {
  listeners.push(listen);
}

export const readChats = () => transact("readonly", (chats) => resultOf(chats.getAll()));
export const readChat = (id) => transact("readonly", (chats) => resultOf(chats.get(id)));

/** Returns the contents of a chat's files, by their ids. */
export function readFiles(id) {
  return transact("readonly", async (_, files) => {
    const found = await resultOf(files.getAll(filesOf(id)));
    return new Map(found.map((file) => [file.id, file.content]));
  });
}

/**
 * Stores what `change` makes of a chat as it is now, so that no other tab's work is overwritten. It returns the result.
 * The files that the chat names are added from `contents`, and the others are deleted.
 */
export async function updateChat(id, change, contents) {
  const record = await transact("readwrite", async (chats, files) => {
    const changed = change(await resultOf(chats.get(id)));
    const named = new Set([changed.draft, ...changed.messages].flatMap(({ files }) => files.map((file) => file.id)));
    for (const key of await resultOf(files.getAllKeys(filesOf(id)))) {
      if (!named.delete(key[1])) files.delete(key);
    }
    for (const file of named) {
      if (contents.has(file)) files.put({ chat: id, id: file, content: contents.get(file) });
    }
    chats.put(changed);
    return changed;
  });
  announce(id);
  return record;
}

export async function deleteChat(id) {
  await transact("readwrite", (chats, files) => {
    chats.delete(id);
    files.delete(filesOf(id));
  });
  announce(id);
}

function announce(id) {
  channel.postMessage(id);
  for (const listen of listeners) listen(id, false);
}

// In a key, an array comes after every string.
const filesOf = (id) => IDBKeyRange.bound([id], [id, []]);

async function transact(mode, work) {
  try {
    const transaction = (await (opening ??= open())).transaction(["chats", "files"], mode);
    const ended = new Promise((resolve, reject) => {
      transaction.oncomplete = resolve;
      transaction.onabort = () => reject(transaction.error);
    });
    const working = work(transaction.objectStore("chats"), transaction.objectStore("files"));
    const [result] = await Promise.all([working, ended]);
    return result;
  } catch (error) {
    throw new Error(explain(error));
  }
}

async function open() {
  const request = indexedDB.open("tokenmill", VERSION);
  request.onupgradeneeded = () => {
    request.result.createObjectStore("chats", { keyPath: "id" });
    request.result.createObjectStore("files", { keyPath: ["chat", "id"] });
  };
  const database = await resultOf(request);
  // A tab with a newer page must be able to migrate it, and the user may clear the site's data.
  database.onversionchange = database.onclose = () => {
    database.close();
    opening = null;
  };
  return database;
}

function resultOf(request) {
  return new Promise((resolve, reject) => {
    request.onsuccess = () => resolve(request.result);
    request.onerror = () => reject(request.error);
  });
}

function explain(error) {
  if (error?.name === "QuotaExceededError") {
    return "The browser's storage is full, so your latest changes are not saved. Export some chats, and delete them.";
  }
  const isNewer = error?.name === "VersionError";
  const cause = isNewer ? "A newer tokenmill saved this browser's chats" : "The browser blocks this page's storage";
  return `${cause}, so nothing is saved. Export a chat to keep it.`;
}
