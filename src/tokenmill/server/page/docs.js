// The API reference: the routes and schemas of openapi.json.

import { fieldsOf, nameOf, prose, typeOf } from "./docs-schema.js";
import { byId, element } from "./dom.js";

const METHODS = ["get", "post", "put", "patch", "delete"];

try {
  const response = await fetch("openapi.json");
  if (!response.ok) throw new Error(`the server answered with status ${response.status}`);
  show(await response.json());
} catch (error) {
  byId("error").textContent = `The reference cannot be shown: ${error.message}.`;
}

function show({ info, paths, components }) {
  const schemas = components?.schemas ?? {};
  const routes = Object.entries(paths).flatMap(([path, item]) =>
    METHODS.filter((method) => item[method]).map((method) => ({ ...item[method], method, path })),
  );
  // A request's schema is spelled out under its route, and not a second time among the objects.
  const unshown = new Map(Object.entries(schemas));
  const bodyOf = (schema) => {
    if (!schema.$ref) return fieldsOf(schema);
    const name = nameOf(schema.$ref);
    if (!unshown.delete(name)) return fieldsOf(schema);
    return element("div", { id: `schema-${name}` }, [fieldsOf(schemas[name])]);
  };

  byId("version").textContent = info.version;
  byId("reference").append(...prose(info.description), ...routes.map((route) => routeSection(route, bodyOf)));
  byId("contents").append(...routes.map((route) => element("a", { href: `#${anchorOf(route)}` }, titleOf(route))));
  if (unshown.size) {
    const sections = [...unshown].map(([name, schema]) => schemaSection(name, schema));
    byId("reference").append(element("section", { id: "objects" }, [element("h2", {}, ["Objects"]), ...sections]));
    byId("contents").append(element("a", { href: "#objects" }, ["Objects"]));
  }
  // The browser looked for the address's anchor before it existed.
  if (location.hash) byId(location.hash.slice(1))?.scrollIntoView();
}

function anchorOf({ method, path }) {
  return method + path.replace(/\W+/g, "-");
}

function titleOf({ method, path }) {
  return [element("span", { class: "method" }, [method.toUpperCase()]), " ", element("code", {}, [path])];
}

function routeSection(route, bodyOf) {
  const parts = [element("h2", {}, titleOf(route)), ...prose(route.summary), ...prose(route.description)];
  if (route.parameters?.length) parts.push(element("h3", {}, ["Parameters"]), parameterList(route.parameters));
  const body = route.requestBody?.content["application/json"]?.schema;
  if (body) parts.push(element("h3", {}, ["Request"]), bodyOf(body));
  if (route.responses) parts.push(element("h3", {}, ["Responses"]), responseList(route.responses));
  return element("section", { id: anchorOf(route) }, parts);
}

function parameterList(parameters) {
  return fieldsOf({
    properties: Object.fromEntries(parameters.map((each) => [each.name, { ...each, ...each.schema }])),
    required: parameters.filter(({ required }) => required).map(({ name }) => name),
  });
}

function responseList(responses) {
  const rows = Object.entries(responses).map(([status, { description, content = {} }]) => {
    const types = Object.entries(content).map(([media, { schema }]) =>
      element("span", { class: "type" }, media === "application/json" && schema ? typeOf(schema) : [media]),
    );
    const term = element("dt", {}, [element("code", {}, [status])]);
    return element("div", {}, [term, element("dd", {}, [...types, ...prose(description)])]);
  });
  return element("dl", {}, rows);
}

function schemaSection(name, schema) {
  const parts = [element("h3", {}, [name]), ...prose(schema.description), fieldsOf(schema)];
  return element("section", { id: `schema-${name}` }, parts);
}
