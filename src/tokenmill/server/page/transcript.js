// The conversation on the page.

import { arrange, button, byId, element } from "./dom.js";
import { AnswerView, QuestionView } from "./message-view.js";
import { pathOf } from "./records.js";

export class Transcript {
  #actions;
  #views = new Map();
  #divider;

  constructor(actions) {
    this.#actions = actions;
    const text = element("span", {}, ["The model does not see the messages above."]);
    this.#divider = element("p", { class: "divider" }, [text, button("Send them again", actions.sendAll)]);
  }

  /** `live` is the answer that this tab is receiving, which is ahead of its record. */
  show({ id, record, files }, { live, isBusy }) {
    const [path, views, elements] = [pathOf(record), new Map(), []];
    for (const step of path) {
      // The versions of a message share a view, so its buttons keep the focus.
      const key = `${id} ${step.message.parent} ${step.message.role}`;
      const View = step.message.role === "user" ? QuestionView : AnswerView;
      const view = this.#views.get(key) ?? new View(this.#actions);
      view.show(step, { files, live, isBusy, isLast: step === path.at(-1) });
      if (step.message.id === record.firstSent && elements.length) elements.push(this.#divider);
      views.set(key, view);
      elements.push(view.element);
    }
    // An edit waits for its message to be shown again.
    this.#views = new Map([...[...this.#views].filter(([, view]) => view.isEditing), ...views]);
    arrange(byId("transcript"), elements);
  }

  get isEditing() {
    return [...this.#views.values()].some((view) => view.isEditing);
  }

  showLive(live) {
    for (const view of this.#views.values()) if (view.message.id === live.id) view.showText(live);
  }
}
