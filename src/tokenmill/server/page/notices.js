// The messages above the composer. Each has a topic, and replaces the one before it on that topic.

import { button, byId, element } from "./dom.js";

const shown = new Map();

/** Shows a problem. `actions` maps each button's text to what it does. */
export const showAlert = (topic, text, actions = {}) => show(byId("alerts"), topic, text, actions);

/** Shows something that is no problem, such as an offer to undo. */
export const showNotice = (topic, text, actions = {}) => show(byId("notices"), topic, text, actions);

export function dismiss(...topics) {
  for (const topic of topics) {
    if (shown.get(topic)?.contains(document.activeElement)) byId("message").focus();
    shown.get(topic)?.remove();
    shown.delete(topic);
  }
}

function show(region, topic, text, actions) {
  // A screen reader would read it out again.
  if (shown.get(topic)?.firstChild.textContent === text && !Object.keys(actions).length) return shown.get(topic);
  dismiss(topic);
  const choose = (action) => () => {
    dismiss(topic);
    action?.();
  };
  const buttons = Object.entries(actions).map(([name, action]) => button(name, choose(action)));
  shown.set(topic, element("div", {}, [element("p", {}, [text]), ...buttons, button("×", choose(), "Dismiss")]));
  return region.appendChild(shown.get(topic));
}
