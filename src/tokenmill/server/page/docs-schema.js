// JSON Schema, put in words.

import { element } from "./dom.js";
import { MarkdownView } from "./markdown-view.js";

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

export const nameOf = (reference) => reference.split("/").at(-1);

/** A description as a list of no or one element. Its line ends are where a docstring wrapped, so they go. */
export function prose(text) {
  if (!text) return [];
  const unwrapped = text.includes("```") ? text : text.replace(/(?<=\S)\n(?=[\p{L}`("])/gu, " ");
  return [new MarkdownView(unwrapped).element];
}

/** A type as text and links. Named schemas are linked and not expanded, so they may be recursive. */
export function typeOf(schema) {
  if (schema.$ref) return [element("a", { href: `#schema-${nameOf(schema.$ref)}` }, [nameOf(schema.$ref)])];
  if (schema.allOf) return joined(schema.allOf.map(typeOf), " & ");
  const options = optionsOf(schema);
  if (options) return joined(options.map(typeOf), " | ");
  if (schema.const !== undefined) return [JSON.stringify(schema.const)];
  // A 64-bit limit would be shown rounded, and nobody comes near it.
  const limits = Object.keys(LIMITS).filter((key) => Math.abs(schema[key]) <= Number.MAX_SAFE_INTEGER);
  const suffix = limits.length ? ` (${limits.map((key) => LIMITS[key].replace("#", schema[key])).join(", ")})` : "";
  if (schema.items) return ["array of ", ...grouped(schema.items), suffix];
  if (schema.additionalProperties instanceof Object) return ["map to ", ...grouped(schema.additionalProperties)];
  return [(schema.type ?? "any") + suffix];
}

/** An object's fields with the required ones first, or for any other schema its type. */
export function fieldsOf(schema) {
  if (!schema.properties) return element("p", { class: "type" }, typeOf(schema));
  const isRequired = (name) => schema.required?.includes(name) ?? false;
  const names = Object.keys(schema.properties).sort((a, b) => isRequired(b) - isRequired(a));
  const fields = names.map((name) => {
    const field = schema.properties[name];
    const term = [element("code", {}, [name])];
    if (isRequired(name)) term.push(element("span", { class: "required" }, ["required"]));
    const facts = [element("span", { class: "type" }, typeOf(field))];
    if ((field.default ?? null) !== null) {
      facts.push(element("span", { class: "default" }, [`default ${JSON.stringify(field.default)}`]));
    }
    facts.push(...prose(field.description));
    if (field.properties) facts.push(fieldsOf(field));
    return element("div", {}, [element("dt", {}, term), element("dd", {}, facts)]);
  });
  return element("dl", {}, fields);
}

function optionsOf(schema) {
  if (schema.enum) return schema.enum.map((value) => ({ const: value }));
  if (Array.isArray(schema.type)) return schema.type.map((type) => (type === "null" ? { type } : { ...schema, type }));
  return schema.anyOf ?? schema.oneOf;
}

const grouped = (schema) => (optionsOf(schema)?.length > 1 ? ["(", ...typeOf(schema), ")"] : typeOf(schema));

const joined = (parts, separator) => parts.flatMap((part, i) => (i ? [separator, ...part] : part));
