// JSON Schema, put in words.

import { element } from "./dom.js";

const LIMITS = {
  minimum: "≥ #",
  exclusiveMinimum: "> #",
  maximum: "≤ #",
  exclusiveMaximum: "< #",
  minLength: "length ≥ #",
  maxLength: "length ≤ #",
  minItems: "length ≥ #",
  maxItems: "length ≤ #",
};

/** A description as paragraphs. The only markup is `code`. */
export function prose(text) {
  const spans = (paragraph) => paragraph.split("`").map((part, i) => (i % 2 ? element("code", {}, [part]) : part));
  return text ? text.split("\n\n").map((paragraph) => element("p", {}, spans(paragraph))) : [];
}

export const folded = (summary, children) => element("details", {}, [element("summary", {}, summary), ...children]);

export const row = (term, facts) => element("div", {}, [element("dt", {}, term), element("dd", {}, facts)]);

/** A copy of part of the document with each reference replaced by its schema, of which none is recursive. */
export function resolved(part, schemas) {
  if (Array.isArray(part)) return part.map((item) => resolved(item, schemas));
  if (!(part instanceof Object)) return part;
  const { $ref, ...rest } = part;
  const name = $ref?.split("/").at(-1);
  const entries = Object.entries(name ? { ...schemas[name], title: name, ...rest } : rest);
  return Object.fromEntries(entries.map(([key, value]) => [key, resolved(value, schemas)]));
}

/** A whole body: its fields, or each of the forms that it may have. */
export function bodyOf(schema, isRequest = false) {
  if (schema.properties) return [...prose(schema.description), ...fieldsOf(schema, isRequest)];
  if (schema.anyOf) return [...prose(schema.description), ...formsOf(schema.anyOf.flatMap((one) => one.anyOf ?? one))];
  return [element("p", { class: "type" }, [typeOf(schema)]), ...prose(schema.description), ...insideOf(schema)];
}

/** An object's fields. A request marks those that it requires, and an answer those that it may lack. */
function fieldsOf(schema, isRequest) {
  const rowOf = (name) => {
    const field = schema.properties[name];
    const isRequired = schema.required?.includes(name) ?? false;
    const term = [element("code", {}, [name])];
    if (isRequest && isRequired) term.push(" ", element("span", { class: "required" }, ["required"]));
    if (!isRequest && schema.required && !isRequired) term.push(" ", element("small", {}, ["optional"]));
    const facts = [element("span", { class: "type" }, [typeOf(field)])];
    const inside = insideOf(field, isRequest);
    if ((field.default ?? null) !== null && !inside.length) {
      facts.push(" ", element("span", { class: "default" }, [`default ${JSON.stringify(field.default)}`]));
    }
    const made = row(term, [...facts, ...prose(field.description)]);
    if (inside.length) made.append(element("dd", { class: "inside" }, [folded([`Fields of ${name}`], inside)]));
    return made;
  };
  const names = Object.keys(schema.properties);
  const main = schema["x-main-fields"] ?? names;
  const others = names.filter((name) => !main.includes(name));
  const list = (some) => element("dl", {}, some.map(rowOf));
  const summary = `${others.length} more ${others.length > 1 ? "fields" : "field"}`;
  return others.length ? [list(main), folded([summary], [list(others)])] : [list(main)];
}

/** The fields of the objects that a value may hold, however deep in arrays and maps they are. */
function insideOf(schema, isRequest = false) {
  const objects = objectsIn(schema);
  return objects.length === 1 ? fieldsOf(objects[0], isRequest) : formsOf(objects, isRequest);
}

function objectsIn(schema) {
  if (schema.properties) return [schema];
  const parts = schema.anyOf ?? [schema.items, schema.additionalProperties];
  return parts.filter((part) => part instanceof Object).flatMap(objectsIn);
}

/** Alternatives, each folded under the value of its `type` field if it has one, or else under its name. */
function formsOf(forms, isRequest = false) {
  return forms.map((form) => {
    const tag = form.properties?.type;
    const name = tag?.const ?? tag?.enum?.join(", ") ?? form.title ?? typeOf(form);
    const made = folded([element("code", {}, [name])], bodyOf(form, isRequest));
    made.open = forms.length <= 2 && form === forms[0];
    return made;
  });
}

function typeOf(schema) {
  const options = optionsOf(schema);
  if (options) return [...new Set(options.map(typeOf))].join(" | ");
  if (schema.const !== undefined) return JSON.stringify(schema.const);
  // A 64-bit limit would be shown rounded, and nobody comes near it.
  const limits = Object.keys(LIMITS).filter((key) => Math.abs(schema[key]) <= Number.MAX_SAFE_INTEGER);
  const suffix = limits.length ? ` (${limits.map((key) => LIMITS[key].replace("#", schema[key])).join(", ")})` : "";
  if (schema.items) return `array of ${grouped(schema.items)}${suffix}`;
  if (schema.additionalProperties instanceof Object) return `map to ${grouped(schema.additionalProperties)}`;
  return (schema.type ?? "any") + suffix;
}

function optionsOf(schema) {
  if (schema.enum) return schema.enum.map((value) => ({ const: value }));
  if (Array.isArray(schema.type)) return schema.type.map((type) => (type === "null" ? { type } : { ...schema, type }));
  return schema.anyOf;
}

function grouped(schema) {
  const type = typeOf(schema);
  return type.includes(" | ") ? `(${type})` : type;
}
