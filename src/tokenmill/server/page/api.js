// The server's routes. Addresses are relative, so that the page works behind a path prefix.

import { readEvents } from "./event-stream.js";

/** A failure to show to the user. `field` names the setting at fault, if one is. */
export class RequestError extends Error {
  constructor(message, field = null) {
    super(message);
    this.field = field;
  }
}

export async function listModels(key) {
  const response = await request("v1/models", key);
  return (await response.json()).data.filter((model) => model.task === "generate").map((model) => model.id);
}

/** Yields the chunks of a chat completion, and throws unless the stream ends as it should. */
export async function* streamChat(fields, key, signal) {
  const usage = { include_usage: true, continuous_usage_stats: true };
  const body = toJson({ ...fields, stream: true, stream_options: usage });
  const response = await request("v1/chat/completions", key, { method: "POST", body, signal });
  let done = false;
  try {
    for await (const data of readEvents(response.body)) {
      done = data === "[DONE]";
      if (done) continue;
      const chunk = JSON.parse(data);
      if (chunk.error) throw new RequestError(chunk.error.message, chunk.error.param);
      yield chunk;
    }
  } catch (error) {
    // A TypeError is how fetch reports a broken connection.
    if (!(error instanceof TypeError)) throw error;
  }
  if (!done) throw new RequestError("The connection closed before the answer was complete.");
}

async function request(path, key, options = {}) {
  const headers = new Headers(options.body ? { "Content-Type": "application/json" } : {});
  try {
    if (key) headers.set("Authorization", `Bearer ${key}`);
  } catch {
    throw new RequestError("The API key has characters that an HTTP header cannot carry.", "api_key");
  }
  const response = await fetch(path, { ...options, headers }).catch(() => {
    throw new RequestError("The server cannot be reached.");
  });
  if (response.ok) return response;
  if (response.status === 401) {
    const problem = key ? "The server refused this API key. Check it" : "This server needs an API key. Enter it";
    throw new RequestError(`${problem} in the settings.`, "api_key");
  }
  // A proxy's error page is not JSON.
  const error = (await response.json().catch(() => null))?.error;
  throw new RequestError(error?.message ?? `The server answered with status ${response.status}.`, error?.param);
}

/** JSON.stringify refuses a BigInt, and a 64-bit seed does not fit a Number. */
function toJson(fields) {
  const spell = (value) => (typeof value === "bigint" ? String(value) : JSON.stringify(value));
  return `{${Object.entries(fields).map(([name, value]) => `${spell(name)}:${spell(value)}`)}}`;
}
