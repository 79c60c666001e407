/** Makes an element. Strings among the children become text nodes, so none of them is ever read as markup. */
export function element(tag, attributes = {}, children = []) {
  const made = document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
  for (const child of children) made.append(child);
  return made;
}

export const byId = (id) => document.getElementById(id);
