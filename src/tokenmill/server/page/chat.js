// The chat page: holds the conversation, and ties the parts together.

import { streamChat } from "./api.js";
import { Composer } from "./composer.js";
import { byId } from "./dom.js";
import { KvGauge } from "./kv-gauge.js";
import { ScrollFollower } from "./scroll-follower.js";
import { Settings } from "./settings.js";
import { SpeedMeter } from "./speed-meter.js";
import { Turn } from "./turn.js";

const ENDINGS = { length: "Reached the token limit", abort: "Interrupted" };

const transcript = byId("transcript");
const follower = new ScrollFollower(byId("viewport"), transcript);
const settings = new Settings(() => loadModels().catch(showError));
const composer = new Composer({ onSend: ask, onStop: () => answering?.abort(), onError: showError });
const kvGauge = new KvGauge();

let turns = [];
let answering = null;

byId("new-chat").addEventListener("click", () => {
  answering?.abort();
  turns = [];
  transcript.replaceChildren();
  clearError();
  composer.focus();
});
loadModels().catch(showError);

async function loadModels() {
  clearError();
  await settings.loadModels();
}

async function ask(question) {
  const turn = new Turn(question);
  const messages = [...turns.flatMap((earlier) => earlier.messages), turn.asking];
  const speed = new SpeedMeter();
  turns.push(turn);
  transcript.append(turn.element);
  follower.follow();
  clearError();
  settings.uncoverChat();
  answering = new AbortController();
  composer.busy = true;
  try {
    const reason = await receive(messages, turn, speed, answering.signal);
    turn.finish([ENDINGS[reason], speed.summary]);
  } catch (error) {
    const stopped = answering.signal.aborted;
    turn.finish([stopped ? "Stopped" : "Interrupted", speed.summary]);
    if (turn.isEmpty && turns.includes(turn)) withdraw(turn);
    if (!stopped) showError(error);
  } finally {
    // Whatever went wrong, the server must not go on generating.
    answering.abort();
    answering = null;
    composer.busy = false;
    byId("speed").textContent = "";
  }
}

/** Streams the answer into the turn, and returns its finish reason. */
async function receive(messages, turn, speed, signal) {
  if (!settings.model) await settings.loadModels();
  const request = settings.requestFor(messages);
  let reason = null;
  kvGauge.start(request.model);
  try {
    for await (const { choices, usage } of streamChat(request, settings.key, signal)) {
      if (usage) speed.record(usage);
      turn.add(choices[0]?.delta ?? {});
      reason ??= choices[0]?.finish_reason;
    }
  } finally {
    kvGauge.stop();
  }
  return reason;
}

/** Hands an unanswered question back for editing. Many templates refuse two questions in a row. */
function withdraw(turn) {
  turns.pop();
  turn.element.remove();
  composer.restore(turn.question);
}

function showError(error) {
  byId("error").textContent = error.message;
  settings.pointAt(error.field);
}

function clearError() {
  byId("error").textContent = "";
  settings.clearMarks();
}
