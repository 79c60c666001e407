// Turns a chat's messages into those of a request.

export const takesImages = (model) => model.input_modalities.includes("image");

export const hasImages = ({ files }) => files.some(({ kind }) => kind === "image");

/** Returns those of the messages that the model is to see. */
export function sentPart(messages, { firstSent }) {
  return messages.slice(Math.max(messages.findIndex(({ id }) => id === firstSent), 0));
}

export function requestMessages({ record, files }, messages, model) {
  const system = record.settings.system?.trim() ? [{ role: "system", content: record.settings.system }] : [];
  const turns = sentPart(messages, record).filter(({ role, content }) => role === "user" || content);
  return [...system, ...turns.map((message) => ({ role: message.role, content: contentOf(message, files, model) }))];
}

function contentOf(message, contents, model) {
  const [images, texts] = [[], []];
  for (const { id, name, kind } of message.files) {
    if (kind === "text") texts.push(fenced(name, contents.get(id)));
    else if (takesImages(model)) images.push({ type: "image_url", image_url: { url: contents.get(id) } });
    else texts.push(`[The image ${name} is left out.]`);
  }
  const text = [...texts, message.content].filter(Boolean).join("\n\n");
  return images.length ? [...images, { type: "text", text }] : text;
}

function fenced(name, text) {
  const longest = (text.match(/`{3,}/g) ?? []).reduce((most, run) => Math.max(most, run.length), 2);
  const fence = "`".repeat(longest + 1);
  return `${name}:\n${fence}\n${text.replace(/\n$/, "")}\n${fence}`;
}
