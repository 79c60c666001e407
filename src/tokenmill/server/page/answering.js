// Asks for answers, and offers a way on when one fails.

import { RequestError } from "./api.js";
import { formatCount } from "./dom.js";
import { dismiss, showAlert, showNotice } from "./notices.js";
import { hasImages, requestMessages, sentPart, takesImages } from "./prompt.js";
import { receive } from "./receiving.js";
import { addMessage, newId, newMessage, pathOf, removeMessages } from "./records.js";
import { showActivity } from "./status.js";

export class Answering {
  /** The answer in progress, and the chat that it belongs to. It goes on while another chat is shown. */
  live = null;
  chat = null;
  #controller = null;
  #isDraft = false; // whether the question goes back into the box if it fails, where its files can be removed
  #page;

  /** `page` has the `picker` and the `settings`, and functions to `draw`, `drawLive` and `follow`. */
  constructor(page) {
    this.#page = page;
  }

  /** Stops any answer, and resolves once what came of it is in its chat. */
  async stop() {
    this.#controller?.abort();
    while (this.live) await new Promise((resolve) => setTimeout(resolve));
  }

  /** Sends the draft. If nothing comes of it, it goes back into the box, ahead of anything typed since. */
  async send(chat, id = newId()) {
    const { text, files } = chat.record.draft;
    if (this.live || !(text.trim() || files.length)) return;
    const parent = pathOf(chat.record).at(-1)?.message.id ?? "";
    const question = newMessage({ id, parent, content: text, files: [...files] });
    const isSent = (file) => question.files.some((sent) => sent.id === file.id);
    chat.change((record) => {
      addMessage(record, question);
      record.draft.files = record.draft.files.filter((file) => !isSent(file));
    });
    chat.writeDraft("");
    // A second try keeps the id, since it may be the first message that is sent.
    if (await this.answer(chat, question, { isDraft: true, retry: () => this.send(chat, id) })) return;
    chat.change((record) => {
      removeMessages(record, [question.id], question.parent);
      record.draft.files.unshift(...question.files);
    });
    chat.writeDraft([text, chat.record.draft.text].filter(Boolean).join("\n\n"));
  }

  /** Goes on with an answer, as a new version of it. */
  continue(chat, answer) {
    const question = chat.record.messages.find(({ id }) => id === answer.parent);
    return this.answer(chat, question, { start: answer, retry: () => this.continue(chat, answer) });
  }

  /** Adds an answer to a question that is shown, and returns whether any of it came. */
  async answer(chat, question, { start = null, isDraft = false, retry = () => this.answer(chat, question) } = {}) {
    if (this.live || !question) return false;
    const { picker, settings, draw, follow } = this.#page;
    this.#isDraft = isDraft;
    const path = pathOf(chat.record).map(({ message }) => message);
    const history = path.slice(0, path.findIndex(({ id }) => id === question.id) + 1);
    const [content, reasoning] = [start?.content ?? "", start?.reasoning ?? ""];
    const live = newMessage({ parent: question.id, role: "assistant", content, reasoning });
    [this.live, this.chat, this.#controller, picker.activity] = [live, chat, new AbortController(), "waiting"];
    dismiss("request", "context", "file", "model", "server");
    settings.clearMarks();
    chat.change((record) => addMessage(record, live));
    follow();
    try {
      live.ending = await this.#stream(chat, history, Boolean(start));
    } catch (error) {
      live.ending = this.#controller.signal.aborted ? "stopped" : "interrupted";
      if (live.ending === "interrupted") this.#report(error, history, retry);
    }
    this.#controller.abort(); // whatever went wrong, the server must not go on generating
    [this.live, this.#controller, picker.activity] = [null, null, "idle"];
    showActivity("");
    const hasAny = live.content !== content || live.reasoning !== reasoning || !/stopped|interrupted/.test(live.ending);
    if (hasAny) save(chat, live);
    else chat.change((record) => removeMessages(record, [live.id], question.id), live.id);
    if (live.ending === "context") {
      const again = () => (live.content ? this.continue(chat, live) : this.answer(chat, question));
      this.#offerRoom("The context is full, so the answer was cut short.", history, again);
    }
    draw();
    return hasAny;
  }

  /** Saves what has come so far. */
  saveLive() {
    if (this.live) save(this.chat, this.live);
  }

  async #stream(chat, history, continues) {
    const { live } = this;
    const { picker, settings, drawLive } = this.#page;
    const { signal } = this.#controller;
    const sampling = settings.samplingOf(chat.record);
    showActivity("Waiting for the server…");
    // The server may have restarted with other models.
    await Promise.race([picker.refresh(), new Promise((_, reject) => signal.addEventListener("abort", reject))]);
    const model = this.#chooseModel(chat, history);
    live.model = model.id;
    save(chat, live);
    if (model.status !== "loaded") showActivity(`Loading ${model.id}…`);
    const messages = requestMessages(chat, continues ? [...history, live] : history, model);
    const fields = { model: model.id, messages, ...sampling, ...(continues && { continue_final_message: true }) };
    let savedTokens = 0;
    const reason = await receive(fields, live, {
      signal,
      onFirstToken() {
        if (model.status !== "loaded") picker.update();
        picker.activity = "generating";
      },
      onText: drawLive,
      onTick() {
        if (live.tokens !== savedTokens) save(chat, live);
        savedTokens = live.tokens;
      },
    });
    if (reason !== "length") return "stop";
    // A model's context is known for certain only once it is loaded.
    return live.promptTokens + live.tokens >= picker.modelOf(chat.record)?.max_model_len ? "context" : "length";
  }

  #chooseModel(chat, history) {
    const [model, asked] = [this.#page.picker.modelOf(chat.record), chat.record.model];
    if (!model) throw new RequestError("The server has no model that can chat. Get one with `tokenmill pull`.");
    if (this.#isDraft && !takesImages(model) && hasImages(history.at(-1))) {
      throw new RequestError(`${model.id} does not read images. Choose a model that does, or remove the image.`);
    }
    const notes = [];
    if (asked && asked !== model.id) notes.push(`The server no longer has ${asked}, so ${model.id} answers.`);
    if (!takesImages(model) && sentPart(history, chat.record).some(hasImages)) {
      notes.push(`${model.id} does not read images, so the earlier ones are left out.`);
    }
    if (notes.length) showNotice("model", notes.join(" "));
    if (asked !== model.id) chat.change((record) => (record.model = model.id), "model");
    return model;
  }

  #report(error, history, retry) {
    const imageLimit = error.field === "messages" && /allows (\d+)/.exec(error.message);
    if (error.code === "context_length_exceeded") {
      const limit = formatCount(this.#page.picker.modelOf(this.chat.record).max_model_len);
      this.#offerRoom(`This does not fit in the model's context of ${limit} tokens.`, history, retry);
    } else if (error.code === "too_large") {
      this.#offerRoom("This is more than the server takes in one request.", history, retry);
    } else if (imageLimit) {
      this.#offerRoom(`This has more images than the server's limit of ${imageLimit[1]}.`, history, retry);
    } else {
      showAlert("request", error.message);
      this.#page.settings.pointAt(error.field);
    }
  }

  /** Offers to go on without the older half of the turns, if there are any before the last. */
  #offerRoom(problem, history, retry) {
    const { chat } = this;
    const questions = sentPart(history, chat.record).filter(({ role }) => role === "user");
    if (questions.length < 2) {
      const fix = this.#isDraft ? "Shorten your message, remove a file from it" : "Edit or delete your message";
      return showAlert("context", `${problem} ${fix}, or choose another model.`);
    }
    const leaveOut = () => {
      chat.change((record) => (record.firstSent = questions[questions.length >> 1].id), "first sent");
      retry();
    };
    showAlert("context", problem, { "Go on without the older messages": leaveOut });
  }
}

function save(chat, live) {
  const { id, chosen, parent, ...fields } = live;
  chat.change(({ messages }) => Object.assign(messages.find((message) => message.id === id) ?? {}, fields), id);
}
