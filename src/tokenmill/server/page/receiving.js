// Receives one answer from the server, and watches that it keeps coming.

import { checkHealth, streamChat } from "./api.js";
import { formatCount } from "./dom.js";
import { dismiss, showAlert } from "./notices.js";
import { showActivity } from "./status.js";

const SLOW_TICK_MS = 1000;
const SILENCE_MS = 20_000;
// Chunks that arrive in one burst say nothing about the rate.
const BURST_MS = 20;

/**
 * Streams an answer into `live`, and returns its finish reason. `onText` is called soon after it has grown, and
 * `onTick` once a second, for what is less urgent.
 */
export async function receive(fields, live, { signal, onFirstToken, onText, onTick }) {
  let [reason, first, drawing, heardAt, isChecking] = [null, null, null, Date.now(), false];
  let isOver = false;
  const draw = () => {
    drawing = null;
    onText();
  };
  const ticking = setInterval(async () => {
    onTick();
    if (live.rate) showActivity(`${live.rate.toFixed(1)} tokens/s`);
    const silentSince = heardAt;
    if (isChecking || Date.now() - silentSince < SILENCE_MS) return;
    isChecking = true;
    const problem = await checkHealth().catch((error) => error);
    isChecking = false;
    if (isOver || heardAt !== silentSince) return;
    heardAt = Date.now();
    if (problem) showAlert("silence", `${problem.message.replace(/\.?$/, ".")} You can wait, or stop and try again.`);
    else showActivity("Still waiting. The server is busy.");
  }, SLOW_TICK_MS);
  try {
    for await (const { choices, usage, prompt_progress: progress } of streamChat(fields, signal)) {
      const delta = choices[0]?.delta ?? {};
      const hasGrown = usage?.completion_tokens > live.tokens;
      if (progress) {
        const { processed, total } = progress;
        showActivity(`Reading the prompt: ${formatCount(processed)} of ${formatCount(total)}`, processed / total);
      }
      // Keep-alive chunks go on even if the engine is stuck.
      if (progress || hasGrown) {
        heardAt = Date.now();
        dismiss("silence");
      }
      if (usage) [live.promptTokens, live.tokens] = [usage.prompt_tokens, usage.completion_tokens];
      if (hasGrown && !first) {
        first = { tokens: live.tokens, time: performance.now() };
        showActivity("");
        onFirstToken();
      }
      // Counting from the first token leaves out the time spent on the prompt.
      const span = hasGrown ? performance.now() - first.time : 0;
      if (span >= BURST_MS) live.rate = (1000 * (live.tokens - first.tokens)) / span;
      else if (hasGrown) first.tokens = live.tokens;
      live.content += delta.content ?? "";
      live.reasoning += delta.reasoning_content ?? "";
      reason ??= choices[0]?.finish_reason;
      drawing ??= setTimeout(draw); // once for all the chunks that came together
    }
    return reason;
  } finally {
    isOver = true;
    clearTimeout(drawing);
    clearInterval(ticking);
    dismiss("silence");
  }
}
