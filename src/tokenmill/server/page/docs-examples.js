// The examples of openapi.json, as curl commands for this server.

import { prose } from "./docs-schema.js";
import { copyButton, element } from "./dom.js";

const MODEL = "MODEL"; // what the document's examples have in place of a model's name

/** The server's address as the browser reaches it, with any path prefix and no final slash. */
export const ADDRESS = new URL(".", location.origin + location.pathname).href.slice(0, -1);

/** A route's example, with a switch if it can also stream. */
export class Example {
  #route;
  #sendsKey;
  #models = null;
  #code = element("code");
  #hint = element("div", { class: "hint" });
  #streams = element("input", { type: "checkbox" });

  constructor(route, hasKeys) {
    this.#route = route;
    this.#sendsKey = hasKeys && route.security.length > 0;
    const copy = copyButton(() => this.#code.textContent, `Copy the example of ${route.name}`);
    this.#streams.setAttribute("aria-label", `Stream the example of ${route.name}`);
    this.#streams.addEventListener("change", () => this.#show());
    const choice = route.body?.examples.stream ? [element("label", {}, [this.#streams, "Stream"])] : [];
    const caption = element("figcaption", {}, [element("span", {}, ["Example"]), ...choice, copy]);
    const command = element("pre", { tabindex: "0" }, [this.#code]); // so that the keyboard can scroll it
    this.element = element("figure", { "aria-label": `Example of ${route.name}` }, [caption, command, this.#hint]);
    this.#show();
  }

  /** Takes the entries of /v1/models. */
  useModels(models) {
    this.#models = models;
    this.#show();
  }

  #show() {
    const { method, parameters, body, "x-model-tasks": tasks } = this.#route;
    const model = this.#chooseModel(tasks);
    const fill = (value) => (value === MODEL ? (model ?? MODEL) : value);
    const path = this.#route.path.replace(/{(\w+)}/g, (_, name) => {
      const value = fill(parameters.find((parameter) => parameter.name === name).example);
      return value.split("/").map(encodeURIComponent).join("/");
    });
    const fields = body?.examples[this.#streams.checked ? "stream" : "whole"].value;
    const words = ["curl"];
    if (fields?.stream) words.push("-N");
    if (method !== (fields ? "POST" : "GET")) words.push("-X", method);
    if (ADDRESS.includes("[")) words.push("-g"); // or an old curl reads an IPv6 address as a range
    const lines = [[...words, quoted(ADDRESS + path)].join(" ")];
    if (this.#sendsKey) lines.push('-H "Authorization: Bearer $TOKENMILL_API_KEY"');
    if (fields) {
      const pairs = Object.entries(fields).map(([name, value]) => `    "${name}": ${spaced(fill(value))}`);
      lines.push('-H "Content-Type: application/json"', `-d ${quoted(`{\n${pairs.join(",\n")}\n  }`)}`);
    }
    this.#code.textContent = lines.join(" \\\n  ");
    const lacksModel = this.#models && tasks && !model;
    const hint = lacksModel ? `This server has no model whose task is \`${tasks.join("` or `")}\`.` : "";
    this.#hint.replaceChildren(...prose(hint));
  }

  /** A model that suits the route, and if possible one that is loaded already. */
  #chooseModel(tasks) {
    const models = this.#models ?? [];
    const suited = tasks?.flatMap((task) => models.filter((model) => model.task === task)) ?? models;
    return (suited.find((model) => model.status === "loaded") ?? suited[0])?.id;
  }
}
/** One word of a POSIX shell. */
const quoted = (text) => (/^[\w%./:-]+$/.test(text) ? text : `'${text.replaceAll("'", "'\\''")}'`);

/** JSON on one line, with a space after each comma and colon. */
const spaced = (value) => JSON.stringify(value, null, 1).replace(/,\n */g, ", ").replace(/\n */g, "");
