// What a chat's record holds. Its messages are a tree: the versions of a question or an answer share a parent, and the
// one that was chosen last is shown.

const TITLE_LENGTH = 80;

export function newId() {
  return [...crypto.getRandomValues(new Uint32Array(3))].map((word) => word.toString(36)).join("");
}

/** `settings` holds the fields' texts as typed. Messages before `firstSent` are shown, but not sent to the model. */
export function newRecord(id, { model = "", settings = {} } = {}) {
  const draft = { text: "", files: [] };
  return { id, title: "", updated: Date.now(), model, settings: { ...settings }, draft, messages: [], firstSent: "" };
}

/** A file is `{id, name, kind}`, of the kind "image" or "text". The first message's parent is "". */
export function newMessage(fields) {
  const answer = { reasoning: "", model: "", ending: "", promptTokens: 0, tokens: 0, rate: 0 };
  return { id: newId(), parent: "", role: "user", content: "", files: [], chosen: Date.now(), ...answer, ...fields };
}

/** Returns the conversation as it is shown. Each step has its `message`, and all the `versions` of that. */
export function pathOf({ messages }) {
  const children = new Map();
  for (const message of messages) {
    if (!children.has(message.parent)) children.set(message.parent, []);
    children.get(message.parent).push(message);
  }
  const path = [];
  for (let versions = children.get(""); versions; versions = children.get(path.at(-1).message.id)) {
    path.push({ versions, message: versions.reduce((best, other) => (other.chosen >= best.chosen ? other : best)) });
  }
  return path;
}

export function choose(record, id) {
  const message = record.messages.find((other) => other.id === id);
  // The clock may have been set back, or be another machine's.
  if (message) message.chosen = 1 + record.messages.reduce((latest, other) => Math.max(latest, other.chosen), 0);
}

export function addMessage(record, message) {
  record.messages.push(structuredClone(message));
  choose(record, message.id);
  record.updated = Date.now();
}

/** Removes messages, and hands what followed them to `parent`. */
export function removeMessages(record, ids, parent) {
  const next = pathOf(record).find(({ message }) => ids.includes(message.parent) && !ids.includes(message.id))?.message;
  record.messages = record.messages.filter(({ id }) => !ids.includes(id));
  for (const message of record.messages) if (ids.includes(message.parent)) message.parent = parent;
  if (next) choose(record, next.id);
  if (ids.includes(record.firstSent)) record.firstSent = next?.id ?? "";
}

export const isBlank = ({ title, draft, messages }) => !(title || messages.length || draft.text || draft.files.length);

export function titleOf(record) {
  const first = pathOf(record)[0]?.message;
  const [text, files] = first ? [first.content, first.files] : [record.draft.text, record.draft.files];
  const start = text.trim().slice(0, TITLE_LENGTH).replace(/\s+/g, " ") || files[0]?.name;
  return record.title || (first ? start : start && `Draft: ${start}`) || "New chat";
}
