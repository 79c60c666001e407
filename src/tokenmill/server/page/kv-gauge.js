// How full the KV cache is. It is read only around an answer, so that an open page leaves an idle server idle.

import { byId } from "./dom.js";

const POLL_MS = 500;

export class KvGauge {
  #timer = null;
  #metricsOff = false;
  #reading = null;
  #model = "";

  start(model) {
    this.#model = model;
    clearTimeout(this.#timer);
    this.#timer = setInterval(() => this.#read(), POLL_MS);
    this.#read();
  }

  /** Reads once more, after the server has had time to free the answer's blocks. */
  stop() {
    clearInterval(this.#timer);
    this.#timer = setTimeout(async () => {
      await this.#reading;
      this.#read();
    }, POLL_MS);
  }

  #read() {
    if (this.#metricsOff) return;
    this.#reading ??= this.#update()
      .catch(() => (byId("kv").hidden = true))
      .finally(() => (this.#reading = null));
  }

  async #update() {
    const response = await fetch("metrics", { cache: "no-store" });
    this.#metricsOff = response.status === 404;
    const text = response.ok ? await response.text() : "";
    const [usage] = samplesOf(text, "vllm:kv_cache_usage_perc", this.#model);
    byId("kv").hidden = !usage;
    if (!usage) return;
    byId("kv-meter").value = usage.value;
    byId("kv-percent").textContent = `${(100 * usage.value).toFixed(1)}%`;
    byId("kv-tokens").textContent = samplesOf(text, "tokenmill:kv_cache_tokens", this.#model)
      .map(({ labels, value }) => `${value.toLocaleString("en")} ${labels.state}`)
      .join(" · ");
  }
}

/** One model's samples of a metric in Prometheus text. A model with several names is reported under just one. */
function samplesOf(text, metric, model) {
  const lines = text.split("\n").filter((line) => line.startsWith(`${metric}{`));
  const samples = lines.map((line) => ({
    labels: Object.fromEntries([...line.matchAll(/(\w+)="((?:[^"\\]|\\.)*)"/g)].map((pair) => pair.slice(1))),
    value: parseFloat(line.slice(line.lastIndexOf("}") + 1)),
  }));
  const named = (name) => samples.filter(({ labels }) => labels.model_name === name);
  return named(model).length ? named(model) : named(samples[0]?.labels.model_name);
}
