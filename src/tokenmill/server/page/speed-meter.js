// The count and the rate of one answer's tokens.

import { byId } from "./dom.js";

// Chunks that arrive in one burst say nothing about the rate.
const MIN_SPAN_MS = 100;

export class SpeedMeter {
  #sent = performance.now();
  #first = null;
  #tokens = 0;
  #rate = 0;

  record({ completion_tokens: tokens }) {
    if (!(tokens > this.#tokens)) return;
    const now = performance.now();
    this.#first ??= { tokens, time: now };
    this.#tokens = tokens;
    // Counting from the first token leaves out the time spent on the prompt.
    const from = now - this.#first.time >= MIN_SPAN_MS ? this.#first : { tokens: 0, time: this.#sent };
    this.#rate = (1000 * (tokens - from.tokens)) / Math.max(now - from.time, 1);
    byId("speed").textContent = this.summary;
  }

  get summary() {
    if (!this.#tokens) return "";
    return `${this.#tokens} ${this.#tokens === 1 ? "token" : "tokens"} · ${this.#rate.toFixed(1)} tokens/s`;
  }
}
