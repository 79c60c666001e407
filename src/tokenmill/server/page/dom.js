// Small helpers that both pages share.

const COPIED_MS = 1500;

/** Makes an element. Strings among the children become text nodes, so none of them is ever read as markup. */
export function element(tag, attributes = {}, children = []) {
  const made = document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
  for (const child of children) made.append(child);
  return made;
}

export const byId = (id) => document.getElementById(id);

/** Makes a button. Give it a `name` where its text alone would not tell a screen reader what it does. */
export function button(text, onClick, name = null) {
  const made = element("button", { type: "button", ...(name && { "aria-label": name, title: name }) }, [text]);
  made.addEventListener("click", onClick);
  return made;
}

/** Makes a button that copies what `getText` returns, and says for a moment whether it did. */
export function copyButton(getText, name = null) {
  const made = button("Copy", async () => {
    made.textContent = (await copyText(getText())) ? "Copied" : "Copy failed";
    setTimeout(() => (made.textContent = "Copy"), COPIED_MS);
  }, name);
  made.ariaLive = "polite";
  return made;
}

async function copyText(text) {
  try {
    await navigator.clipboard.writeText(text);
    return true;
  } catch {
    // There is no clipboard API over plain HTTP from another machine.
    const fill = (event) => {
      event.clipboardData.setData("text/plain", text);
      event.preventDefault();
    };
    document.addEventListener("copy", fill);
    const isCopied = document.execCommand("copy");
    document.removeEventListener("copy", fill);
    return isCopied;
  }
}

/** Says whether a key press is a plain Enter, and not one that ends a line or confirms an IME's composition. */
export function isSubmit(event) {
  // Safari ends a composition before the Enter that confirms it, and only this key code tells.
  return event.key === "Enter" && !event.shiftKey && !event.isComposing && event.keyCode !== 229;
}

/** Leaves a text that is already there alone, or a screen reader would read it out again. */
export function setText(target, text) {
  if (target.textContent !== text) target.textContent = text;
}

export function fitHeight(box) {
  box.style.height = "auto";
  box.style.height = `${box.scrollHeight}px`;
}

/** Makes a parent's children these elements. Those already in place are not moved, so they keep the focus. */
export function arrange(parent, children) {
  const wanted = new Set(children);
  for (const child of [...parent.children]) if (!wanted.has(child)) child.remove();
  let next = parent.firstElementChild;
  for (const child of children) {
    if (child === next) next = next.nextElementSibling;
    else parent.insertBefore(child, next);
  }
}

export const formatCount = (number) => number.toLocaleString("en");
