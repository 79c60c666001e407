// The line under the composer: what the server is doing, and how full the context is.

import { byId, formatCount, setText } from "./dom.js";
import { pathOf } from "./records.js";

/** Shows a text, with a bar if there is a `share` that is done. */
export function showActivity(text, share = null) {
  setText(byId("activity"), text);
  byId("progress").hidden = share === null;
  if (share !== null) byId("progress").value = share;
}

/** Shows the tokens that the latest answer and its prompt took, which the next message adds to. */
export function showContext(record, model, live) {
  const counted = live?.promptTokens ? live : pathOf(record).findLast(({ message }) => message.promptTokens)?.message;
  const [used, limit] = [counted ? counted.promptTokens + counted.tokens : 0, model?.max_model_len];
  byId("context").hidden = !limit;
  if (!limit) return;
  byId("context-meter").value = used / limit;
  byId("context-tokens").textContent = `${formatCount(used)} of ${formatCount(limit)}`;
}
