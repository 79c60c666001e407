"""Keeps the Prometheus metrics. Those that vLLM has go by its names, so that its dashboards work."""

from collections.abc import Iterable, Iterator

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from tokenmill.server.served_model import ServedModel
from tokenmill.server.settings import Settings

_MODEL = ["model_name"]
_SECONDS = [step * 10.0**power for power in range(-3, 3) for step in (1, 2.5, 5, 7.5)]
_SPECULATION = {
    "vllm:spec_decode_num_drafts": "Drafts that a step checked.",
    "vllm:spec_decode_num_draft_tokens": "Tokens in those drafts.",
    "vllm:spec_decode_num_accepted_tokens": "Drafted tokens that were right.",
}
_DISK = {
    "tokenmill:prefix_cache_disk_hits": "Prompt tokens found in the prefix cache that came from disk.",
    "tokenmill:prefix_cache_disk_read_bytes": "Bytes read from the prefix cache on disk.",
    "tokenmill:prefix_cache_disk_written_bytes": "Bytes written to the prefix cache on disk.",
}


class Metrics(Collector):
    """Holds the counters that requests update, and reads each engine's statistics when it is scraped."""

    def __init__(self, models: Iterable[ServedModel], settings: Settings) -> None:
        registry = self._registry = CollectorRegistry()
        self._models = models
        self.observers = [make_observer(registry) for make_observer in settings.profile.observers]
        registry.register(self)
        ProcessCollector(registry=registry)

        def counter(name: str, meaning: str, *labels: str) -> Counter:
            return Counter(name, meaning, [*_MODEL, *labels], registry=registry)

        def seconds(name: str, meaning: str) -> Histogram:
            return Histogram(name, meaning, _MODEL, registry=registry, buckets=_SECONDS)

        self.prompt_tokens = counter("vllm:prompt_tokens", "Tokens in prompts.")
        self.generation_tokens = counter("vllm:generation_tokens", "Tokens generated.")
        self.cache_queries = counter("vllm:prefix_cache_queries", "Prompt tokens sought in the prefix cache.")
        self.cache_hits = counter("vllm:prefix_cache_hits", "Prompt tokens found in the prefix cache.")
        self.finished = counter("vllm:request_success", "Choices that ended, by reason.", "finished_reason")
        self.first_token = seconds("vllm:time_to_first_token_seconds", "From a request to a choice's first token.")
        self.between_tokens = seconds("vllm:inter_token_latency_seconds", "Between a choice's tokens.")
        self.whole_answer = seconds("vllm:e2e_request_latency_seconds", "From a request to a choice's end.")
        self.responses = Counter("tokenmill:http_responses", "HTTP responses.", ["route", "status"], registry=registry)

    def render(self) -> bytes:
        counters = (self.prompt_tokens, self.generation_tokens, self.cache_queries, self.cache_hits)
        for metric in (*counters, self.first_token, self.between_tokens, self.whole_answer):
            for model in self._models:
                metric.labels(model.names[0])  # creates the series, since a rate needs a zero to start from
        return generate_latest(self._registry)

    def collect(self) -> Iterator[Metric]:
        running = GaugeMetricFamily("vllm:num_requests_running", "Sequences in the batch.", labels=_MODEL)
        waiting = GaugeMetricFamily("vllm:num_requests_waiting", "Sequences in the queue.", labels=_MODEL)
        usage = GaugeMetricFamily("vllm:kv_cache_usage_perc", "The KV cache's share in use, 0 to 1.", labels=_MODEL)
        tokens = GaugeMetricFamily("tokenmill:kv_cache_tokens", "The KV cache, by state.", labels=[*_MODEL, "state"])
        preemptions = CounterMetricFamily("vllm:num_preemptions", "Sequences sent back to the queue.", labels=_MODEL)
        speculation = [CounterMetricFamily(name, meaning, labels=_MODEL) for name, meaning in _SPECULATION.items()]
        disk = [CounterMetricFamily(name, meaning, labels=_MODEL) for name, meaning in _DISK.items()]
        for model in self._models:
            name, stats = model.names[0], model.loaded.engine.stats()
            running.add_metric([name], stats.num_running)
            waiting.add_metric([name], stats.num_waiting)
            usage.add_metric([name], stats.kv_tokens_held / stats.kv_tokens)
            tokens.add_metric([name, "held"], stats.kv_tokens_held)
            tokens.add_metric([name, "cached"], stats.kv_tokens_cached)
            tokens.add_metric([name, "free"], stats.kv_tokens - stats.kv_tokens_held - stats.kv_tokens_cached)
            preemptions.add_metric([name], stats.num_preemptions)
            for counters, counts in ((speculation, stats.acceptance), (disk, stats.disk)):
                for counter, count in zip(counters, counts or (), strict=False):
                    counter.add_metric([name], count)
        yield from (running, waiting, usage, tokens, preemptions)
        yield from (counter for counter in speculation + disk if counter.samples)
