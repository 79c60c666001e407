"""Makes the server answer and count as OpenVINO Model Server does, so that its clients and dashboards work."""

from collections.abc import Collection
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

from prometheus_client import CollectorRegistry, Gauge, Histogram

from tokenmill import validation
from tokenmill.server.profile import Profile

_MICROSECONDS = [10 * 1.8**power for power in range(33)]
_BY_CALL = ("api", "method", "name")


def ovms_profile(metrics_list: Collection[str] = ()) -> Profile:
    """Returns OVMS's profile, with the metrics in `metrics_list`, or with all of them if it is empty."""
    for name in metrics_list:
        if not name.startswith("ovms_"):
            validation.refuse("metrics_list", "names that start with ovms_", name)
    return Profile(
        model_owner="OVMS",
        completion_max_tokens=None,
        completion_chunk_object="text_completion.chunk",
        empty_message={"content": "", "tool_calls": []},
        samples_when_best_of_is_n=False,
        parses_with_special_tokens=False,
        metrics_off_message="metrics are off; start the server with --metrics_enable",
        observers=[partial(_GraphMetrics, metrics_list)],
    )


class _GraphMetrics:
    """Keeps the metrics that OVMS has for a graph."""

    def __init__(self, metrics_list: Collection[str], registry: CollectorRegistry) -> None:
        def make(metric_type: Any, name: str, meaning: str, labels: tuple[str, ...], **extras: object) -> Any:
            is_exported = name in metrics_list or not metrics_list
            return metric_type(name, meaning, labels, registry=registry if is_exported else None, **extras)

        # The counts are gauges, since the client library would add _total to a counter's name.
        self._current: Gauge = make(Gauge, "ovms_current_graphs", "Requests in progress.", ("name",))
        self._accepted = make(Gauge, "ovms_requests_accepted", "Requests that were taken on.", _BY_CALL)
        self._rejected = make(Gauge, "ovms_requests_rejected", "Requests for which the queue was full.", _BY_CALL)
        self._responses = make(Gauge, "ovms_responses", "Whole answers, and events of streams.", _BY_CALL)
        self._errors = make(Gauge, "ovms_graph_error", "Requests that were taken on, and failed.", _BY_CALL)
        self._times = make(
            Histogram, "ovms_graph_processing_time_us", "Time per request.", ("method", "name"), buckets=_MICROSECONDS
        )

    def in_progress(self, model_name: str) -> AbstractContextManager[object]:
        return self._current.labels(model_name).track_inprogress()

    def record(self, model_name: str, status: int, num_events: int, seconds: float) -> None:
        method, is_rejected = "Stream" if num_events else "Unary", status == 429
        labels = ("V3", method, model_name)
        # Adding 0 makes a series appear before its first event.
        self._rejected.labels(*labels).inc(1 if is_rejected else 0)
        self._accepted.labels(*labels).inc(0 if is_rejected else 1)
        self._errors.labels(*labels).inc(1 if status >= 400 and not is_rejected else 0)
        self._responses.labels(*labels).inc(max(num_events, 1 if status < 400 else 0))
        self._times.labels(method, model_name).observe(seconds * 1e6)
