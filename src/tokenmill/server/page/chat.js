// The chat page: opens the chat that the address names, and ties the parts together.

import { Answering } from "./answering.js";
import { renderMarkdown } from "./api.js";
import { ChatList } from "./chat-list.js";
import { Chat, unsaved } from "./chat-state.js";
import { Composer } from "./composer.js";
import { byId } from "./dom.js";
import { ModelPicker } from "./model-picker.js";
import { dismiss, showAlert, showNotice } from "./notices.js";
import { uncoverChat } from "./panels.js";
import { addMessage, choose, isBlank, newId, newMessage, newRecord, removeMessages, titleOf } from "./records.js";
import { ScrollFollower } from "./scroll-follower.js";
import { Settings } from "./settings.js";
import { showContext } from "./status.js";
import { onStoreChange } from "./store.js";
import { Transcript } from "./transcript.js";

let chat = null;
let prepared = null; // a chat that was left with nothing but its own system prompt, and so is not in the list
const watched = new WeakSet();

const follower = new ScrollFollower(byId("viewport"), byId("transcript"));
const settings = new Settings(() => {
  dismiss("request");
  picker.update();
});
const picker = new ModelPicker({
  onChange: draw,
  onKeyError({ message, field }) {
    showAlert("request", message);
    settings.pointAt(field);
  },
});
const answering = new Answering({
  picker,
  settings,
  draw,
  drawLive: () => transcript.showLive(answering.live),
  follow() {
    uncoverChat();
    follower.follow();
  },
});
const composer = new Composer({ onSend: () => answering.send(chat), onStop: () => answering.stop() });
const transcript = new Transcript({
  choose: ({ id }) => chat.change((record) => choose(record, id)),
  answer: (question) => ask(question),
  regenerate: ({ parent }) => ask(chat.record.messages.find(({ id }) => id === parent)),
  continue(answer) {
    composer.focus();
    answering.continue(chat, answer);
  },
  sendAll: () => chat.change((record) => (record.firstSent = ""), "first sent"),
  edit,
  deleteTurn,
});
const list = new ChatList({ chatOf, beforeDelete });

const latest = await list.load();
if (!addressedId()) history.replaceState(null, "", `#${newId()}`);
show(await chatOf(addressedId(), latest));
document.body.inert = false;
composer.focus();
picker.update().then(() => renderMarkdown([], false).catch(() => {})); // starts the renderer before it is needed

byId("new-chat").addEventListener("click", startChat);
byId("chat-list").addEventListener("click", ({ target }) => target.matches("a") && uncoverChat());
onStoreChange((id, isForeign) => isForeign && [chat, answering.chat].find((held) => held?.id === id)?.refresh());
addEventListener("hashchange", async () => {
  const id = addressedId();
  const opened = id && (await chatOf(id, chat.record));
  if (id === addressedId()) opened ? show(opened) : startChat();
});
addEventListener("beforeunload", (event) => {
  answering.saveLive();
  if (transcript.isEditing || isAnyAtRisk()) event.preventDefault();
});

function isAnyAtRisk() {
  return [...unsaved.values()].some((held) => held.hasFailed);
}

function addressedId() {
  return /^#(\w+)$/.exec(location.hash)?.[1];
}

/** Returns a chat, as the one object that this tab has for it. A new one has the model and the settings of `like`. */
async function chatOf(id, like) {
  const found = [chat, answering.live && answering.chat].find((held) => held?.id === id);
  return found ?? watch(await Chat.open(id, like));
}

function watch(opened) {
  if (watched.has(opened)) return opened;
  watched.add(opened);
  opened.addEventListener("change", ({ detail: key }) => {
    if (opened !== chat) list.show();
    else if (key === "draft" && opened.record.messages.length) composer.show(chat, Boolean(answering.live));
    else draw();
  });
  opened.addEventListener("failure", ({ detail }) => showAlert("storage", detail.message));
  opened.addEventListener("saved", () => isAnyAtRisk() || dismiss("storage"));
  opened.addEventListener("deleted", () => {
    const keep = () => opened.change(() => {});
    if (opened === chat) showNotice("undo", "This chat was deleted in another tab.", { "Keep it": keep });
  });
  return opened;
}

function show(opened) {
  if (chat && isBlank(chat.record) && chat.record.settings.system !== opened.record.settings.system) prepared = chat;
  chat = opened;
  dismiss("request", "context", "file", "model");
  settings.clearMarks();
  draw();
  follower.follow();
}

function draw() {
  const state = { live: answering.chat === chat ? answering.live : null, isBusy: Boolean(answering.live) };
  transcript.show(chat, state);
  composer.show(chat, state.isBusy);
  settings.show(chat);
  picker.show(chat);
  list.show(chat.id);
  showContext(chat.record, picker.modelOf(chat.record), state.live);
  const title = chat.record.messages.length ? `${titleOf(chat.record)} · tokenmill` : "tokenmill";
  if (document.title !== title) document.title = title;
}

function startChat() {
  const waiting = prepared?.record.settings.system && isBlank(prepared.record) ? prepared : null;
  if (!isBlank(chat.record) || !addressedId()) goTo(waiting ?? watch(new Chat(newRecord(newId(), chat.record))));
  uncoverChat();
  composer.focus();
}

function goTo(other) {
  history.pushState(null, "", `#${other.id}`);
  show(other);
}

/** Leaves a chat that is about to be deleted, and returns what goes back to it. */
async function beforeDelete(deleted) {
  if (answering.chat === deleted) await answering.stop();
  if (deleted !== chat) return () => {};
  goTo(watch(new Chat(newRecord(newId(), chat.record))));
  return () => goTo(deleted);
}

function ask(question) {
  composer.focus(); // the button is about to go
  answering.answer(chat, question);
}

/** Adds a version of a message, and returns whether it could. */
function edit({ id, parent, role, files, reasoning, model }, content) {
  if (answering.live) return false;
  const fields = role === "user" ? { files } : { reasoning, model, ending: "edited" };
  const version = newMessage({ parent, role, content, ...fields });
  chat.change((record) => {
    addMessage(record, version);
    if (record.firstSent === id) record.firstSent = version.id;
  });
  if (role === "user") queueMicrotask(() => ask(version));
  return true;
}

function deleteTurn(question) {
  const edited = chat;
  const { messages, firstSent } = edited.record;
  const removed = structuredClone(messages.filter(({ id, parent }) => [id, parent].includes(question.id)));
  const ids = removed.map(({ id }) => id);
  const parents = new Map(messages.filter(({ parent }) => ids.includes(parent)).map(({ id, parent }) => [id, parent]));
  edited.change((record) => removeMessages(record, ids, question.parent));
  const undo = () => {
    edited.change((record) => {
      record.messages.push(...structuredClone(removed));
      for (const message of record.messages) message.parent = parents.get(message.id) ?? message.parent;
      record.firstSent = firstSent;
      choose(record, question.id);
    });
  };
  showNotice("undo", "Deleted the turn.", { Undo: undo }).querySelector("button").focus();
}
