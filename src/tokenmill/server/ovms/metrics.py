"""The metrics that OVMS has for a graph, so that its dashboards work."""

from collections.abc import Collection
from typing import Any

from prometheus_client import CollectorRegistry, Gauge, Histogram

_MICROSECONDS = [10 * 1.8**power for power in range(33)]
_BY_CALL = ("api", "method", "name")


class GraphMetrics:
    def __init__(self, registry: CollectorRegistry, chosen: Collection[str]) -> None:
        """With none chosen, it has them all."""

        def make(kind: Any, name: str, meaning: str, labels: tuple[str, ...], **extras: object) -> Any:
            return kind(name, meaning, labels, registry=registry if name in chosen or not chosen else None, **extras)

        # The client library would add _total to a counter's name.
        self.current = make(Gauge, "ovms_current_graphs", "Requests in progress.", ("name",))
        self._accepted = make(Gauge, "ovms_requests_accepted", "Requests that were taken on.", _BY_CALL)
        self._rejected = make(Gauge, "ovms_requests_rejected", "Requests for which the queue was full.", _BY_CALL)
        self._responses = make(Gauge, "ovms_responses", "Whole answers, and events of streams.", _BY_CALL)
        self._errors = make(Gauge, "ovms_graph_error", "Requests that were taken on, and failed.", _BY_CALL)
        self._times = make(
            Histogram, "ovms_graph_processing_time_us", "Of a request.", ("method", "name"), buckets=_MICROSECONDS
        )

    def record(self, name: str, status: int, events: int, seconds: float) -> None:
        method, is_rejected = "Stream" if events else "Unary", status == 429
        self._rejected.labels("V3", method, name).inc(is_rejected)
        self._accepted.labels("V3", method, name).inc(not is_rejected)
        self._errors.labels("V3", method, name).inc(status >= 400 and not is_rejected)
        self._responses.labels("V3", method, name).inc(events or status < 400)
        self._times.labels(method, name).observe(seconds * 1e6)
