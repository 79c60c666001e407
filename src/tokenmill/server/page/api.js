// The server's routes. Addresses are relative, so that the page works behind a path prefix.

import { readEvents } from "./event-stream.js";

const ANSWER_MS = 10_000;
// Each packet wakes three of the browser's processes, which may share their processor with the model.
const FLUSH_SECONDS = 0.1;

/** A failure to show to the user. `field` names the setting at fault, if one is, and `code` is the server's. */
export class RequestError extends Error {
  constructor(message, field = null, code = null) {
    super(message);
    this.field = field;
    this.code = code;
  }
}

let key = "";

export function useKey(text) {
  key = text;
}

export async function listModels() {
  const { data } = await (await request("v1/models", { signal: AbortSignal.timeout(ANSWER_MS) })).json();
  return data.filter((model) => model.task === "generate");
}

/** Throws unless the server answers, and says that its engines are well. */
export async function checkHealth() {
  await request("health", { signal: AbortSignal.timeout(ANSWER_MS) });
}

/** Returns each text's `blocks` as trees of elements, and the line on which each of them `starts`. */
export async function renderMarkdown(texts, unfinished) {
  const body = JSON.stringify({ texts: texts.map((text) => text.toWellFormed?.() ?? text), unfinished });
  const response = await request("page/markdown", { method: "POST", body, signal: AbortSignal.timeout(3 * ANSWER_MS) });
  return (await response.json()).rendered;
}

/** Yields the chunks of a chat completion, and throws unless the stream ends as it should. */
export async function* streamChat(fields, signal) {
  const options = { include_usage: true, continuous_usage_stats: true, flush_interval: FLUSH_SECONDS };
  const body = toJson({ ...fields, stream: true, stream_options: options, return_progress: true });
  const response = await request("v1/chat/completions", { method: "POST", body, signal });
  let done = false;
  try {
    for await (const data of readEvents(response.body)) {
      done = data === "[DONE]";
      if (done) continue;
      const chunk = JSON.parse(data);
      if (chunk.error) throw new RequestError(chunk.error.message, chunk.error.param, chunk.error.code);
      yield chunk;
    }
  } catch (error) {
    // A TypeError is how fetch reports a broken connection.
    if (!(error instanceof TypeError)) throw error;
  }
  if (!done) throw new RequestError("The connection closed before the answer was complete.");
}

async function request(path, options) {
  const headers = new Headers(options.body ? { "Content-Type": "application/json" } : {});
  try {
    if (key) headers.set("Authorization", `Bearer ${key}`);
  } catch {
    throw new RequestError("The API key has characters that an HTTP header cannot carry.", "api_key");
  }
  const response = await fetch(path, { ...options, headers, cache: "no-store" }).catch(({ name }) => {
    throw new RequestError(name === "TimeoutError" ? "The server does not answer." : "The server cannot be reached.");
  });
  if (response.ok) return response;
  if (response.status === 401) {
    const problem = key ? "The server refused this API key. Check it" : "This server needs an API key. Enter it";
    throw new RequestError(`${problem} in the settings.`, "api_key");
  }
  // A proxy's error page is not JSON.
  const error = (await response.json().catch(() => null))?.error;
  const code = response.status === 413 ? "too_large" : error?.code;
  throw new RequestError(error?.message ?? `The server answered with status ${response.status}.`, error?.param, code);
}

/** JSON.stringify refuses a BigInt, and a 64-bit seed does not fit a Number. */
function toJson(fields) {
  const spell = (value) => (typeof value === "bigint" ? String(value) : JSON.stringify(value));
  return `{${Object.entries(fields).map(([name, value]) => `${spell(name)}:${spell(value)}`)}}`;
}
