// The API reference: the routes of openapi.json, section by section.

import { ADDRESS, Example } from "./docs-examples.js";
import { bodyOf, folded, prose, resolved, row } from "./docs-schema.js";
import { byId, element } from "./dom.js";

const JSON_TYPE = "application/json";
const examples = [];

try {
  const response = await fetch("openapi.json");
  if (!response.ok) throw new Error(`the server answered with status ${response.status}`);
  show(await response.json());
} catch (error) {
  byId("error").textContent = `The reference cannot be shown: ${error.message}.`;
}

function show({ info, tags, paths, components }) {
  const hasKeys = info["x-has-keys"];
  const routes = Object.entries(resolved(paths, components.schemas)).flatMap(([path, operations]) =>
    Object.entries(operations).map(([verb, operation]) => {
      const [method, body] = [verb.toUpperCase(), operation.requestBody?.content[JSON_TYPE]];
      return { ...operation, method, path, body, name: `${method} ${path}`, id: anchorOf(verb + path) };
    }),
  );
  showIntroduction(info, tags, routes);
  for (const { name, description } of tags) {
    const [id, members] = [anchorOf(name), routes.filter((route) => route.tags.includes(name))];
    const sections = members.map((route) => routeSection(route, hasKeys));
    const parts = [element("h2", {}, [name]), ...prose(description), ...sections];
    byId("reference").append(element("section", { id }, parts));
    const links = members.map((route) => element("li", {}, [linkTo(route, titleOf(route))]));
    const heading = element("a", { class: "group", href: `#${id}` }, [name]);
    byId("contents").append(element("li", {}, [heading, element("ul", { "aria-label": name }, links)]));
  }
  setUpMenu();
  // The browser looked for the address's anchor before it existed.
  if (location.hash) byId(location.hash.slice(1))?.scrollIntoView();
  // Without a key, asking for the models would only put a refusal in the server's log.
  if (!hasKeys) findModels("");
}

function showIntroduction(info, tags, routes) {
  byId("version").textContent = info.version;
  for (const { name, "x-base-path": path } of tags) {
    if (path !== null) byId("addresses").append(row([name], [element("code", {}, [ADDRESS + path])]));
  }
  const open = routes.filter((route) => !route.security.length);
  const links = open.flatMap((route) => [linkTo(route, [element("code", {}, [route.path])]), ", "]);
  const exempt = element("p", {}, ["These never need a key: ", ...links, "their aliases, and the web pages."]);
  byId("keys").append(...prose(info.description), exempt);
  byId(info["x-has-keys"] ? "without-keys" : "with-keys").hidden = true;
  byId("introduction").hidden = false;

  const useKey = async () => (byId("key-status").textContent = await findModels(byId("key").value.trim()));
  byId("use-key").addEventListener("click", useKey);
  byId("key").addEventListener("keydown", (event) => event.key === "Enter" && useKey());
}

/** Puts the served models' names in the examples, and returns a sentence on how that went. */
async function findModels(key) {
  try {
    const response = await fetch("v1/models", { headers: key ? { Authorization: `Bearer ${key}` } : {} });
    if (response.status === 401) return "The server refused this key.";
    const { data } = await response.json();
    if (!data.length) return "The server has no models.";
    for (const example of examples) example.useModels(data);
    return "The examples now name a served model.";
  } catch {
    return "The models could not be listed.";
  }
}

/** The list of routes is always open beside the page. On a narrow screen it covers the page, so it closes after use. */
function setUpMenu() {
  const [menu, wide] = [byId("menu"), matchMedia("(width >= 56rem)")];
  const reset = () => (menu.open = wide.matches);
  wide.addEventListener("change", reset);
  byId("contents").addEventListener("click", reset);
  menu.addEventListener("keydown", (event) => {
    if (event.key !== "Escape" || wide.matches) return;
    reset();
    menu.firstElementChild.focus();
  });
  reset();
}

function anchorOf(name) {
  return name.toLowerCase().replace(/\W+/g, "-");
}

function linkTo(route, children) {
  return element("a", { href: `#${route.id}` }, children);
}

function titleOf({ method, path }) {
  return [element("span", { class: "method" }, [method]), " ", element("code", {}, [path])];
}

function routeSection(route, hasKeys) {
  const example = new Example(route, hasKeys);
  examples.push(example);
  const parts = [element("h3", {}, titleOf(route)), ...prose(route.summary)];
  if (route.description) parts.push(element("div", { class: "note" }, prose(route.description)));
  parts.push(element("div", { class: "facts" }, factsOf(route, hasKeys)), example.element);
  if (route.parameters.length) parts.push(element("h4", {}, ["Parameters"]), ...parameterList(route.parameters));
  if (route.body) parts.push(element("h4", {}, ["Request"]), ...bodyOf(route.body.schema, true));
  parts.push(element("h4", {}, ["Response"]), ...responseParts(route.responses));
  return element("section", { id: route.id, class: "route" }, parts);
}

function factsOf({ method, security, "x-aliases": aliases }, hasKeys) {
  const whenGuarded = hasKeys ? "Needs the API key." : "Needs the API key, if the server has one.";
  const names = aliases.map((alias) => `\`${alias.replace(`${method} `, "")}\``);
  const also = names.length ? ` Also at ${names.join(", ")}.` : "";
  return prose((security.length ? whenGuarded : "Needs no API key.") + also);
}

function parameterList(parameters) {
  const entries = parameters.map(({ name, schema, description, in: place }) => [
    name,
    { ...schema, description: `In the ${place}. ${description}` },
  ]);
  const required = parameters.filter((parameter) => parameter.required).map(({ name }) => name);
  return bodyOf({ properties: Object.fromEntries(entries), required }, true);
}

/** A route's successes share one body, which is shown. Its stream and its errors are folded. */
function responseParts({ default: failure, ...successes }) {
  const statuses = Object.entries(successes).map(([status, { description }]) => `\`${status}\` ${description}`);
  const parts = prose(statuses.join(" "));
  for (const [media, { schema }] of Object.entries(successes[200]?.content ?? {})) {
    if (media === JSON_TYPE) parts.push(...bodyOf(schema));
    else if (schema.anyOf) parts.push(folded(["Stream events, as ", element("code", {}, [media])], bodyOf(schema)));
    else parts.push(element("p", { class: "type" }, [media]));
  }
  return [...parts, folded(["Errors"], bodyOf(failure.content[JSON_TYPE].schema))];
}
