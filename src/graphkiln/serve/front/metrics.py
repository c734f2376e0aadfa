"""The counts as Prometheus metrics: under Triton's names, under TensorFlow Serving's, and by stage under our own."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate
from typing import Any

from prometheus_client import ProcessCollector, generate_latest
from prometheus_client.core import (
    CounterMetricFamily,
    HistogramMetricFamily,
    Metric,
    UnknownMetricFamily,
)

from graphkiln.serve.core.catalog import Catalog
from graphkiln.serve.front.host import host_metrics
from graphkiln.serve.front.statistics import BUCKETS_NS, select

_Versions = Sequence[tuple[list[str], Counter[Any]]]
"""The values of the labels `model` and `version`, with their counts."""

_LABELS = ["model", "version"]
_FAILURE_REASONS = {"UNAVAILABLE": "REJECTED", "DEADLINE_EXCEEDED": "REJECTED", "CANCELLED": "CANCELED"}
TRITON_STAGES = {"queue": "queue", "compute_input": "join", "compute_infer": "run", "compute_output": "split"}


class _Snapshot:
    def __init__(self, versions: _Versions) -> None:
        self._versions = versions

    def collect(self) -> Iterator[Metric]:
        yield from _triton(self._versions)
        yield from _tensorflow_serving(self._versions)
        yield from _own(self._versions)
        yield from host_metrics()
        yield from ProcessCollector(registry=None).collect()


def render(catalog: Catalog, tallies: Mapping[int, Counter[Any]]) -> bytes:
    versions = [([each.name, str(each.version)], tallies.get(each.serial, Counter())) for each in catalog.servables]
    return generate_latest(_Snapshot(versions))  # type: ignore[arg-type]


def _triton(versions: _Versions) -> Iterator[Metric]:
    # Untyped, since the library would end a counter's name in _total, and dashboards know Triton's without.
    def family(name: str, meaning: str, values: Sequence[float]) -> Metric:
        metric = UnknownMetricFamily(f"nv_inference_{name}", meaning, labels=_LABELS)
        for (labels, _), value in zip(versions, values, strict=True):
            metric.add_metric(labels, value)
        return metric

    tallies = [counts for _, counts in versions]
    yield family("request_success", "Requests answered.", [counts["status", "OK"] for counts in tallies])
    yield family("count", "Rows computed.", [counts["rows"] for counts in tallies])
    yield family("exec_count", "Runs of the engine.", [sum(select(counts, "batches").values()) for counts in tallies])
    yield family("pending_request_count", "Requests in the queue.", [counts["waiting"] for counts in tallies])
    totals = [sum(select(counts, "request ns").values()) // 1000 for counts in tallies]
    yield family("request_duration_us", "Microseconds from first byte to reply, summed.", totals)
    for name, stage in TRITON_STAGES.items():
        totals = [counts["stage ns", stage] // 1000 for counts in tallies]
        yield family(f"{name}_duration_us", f"Microseconds in the stage {stage}, summed.", totals)

    failures = UnknownMetricFamily("nv_inference_request_failure", "Requests failed.", labels=[*_LABELS, "reason"])
    for labels, counts in versions:
        reasons = dict.fromkeys(("REJECTED", "CANCELED", "BACKEND", "OTHER"), 0)
        for code, count in select(counts, "failures").items():
            reasons[_FAILURE_REASONS.get(code, "BACKEND")] += count
        for reason, count in reasons.items():
            failures.add_metric([*labels, reason], count)
    yield failures


def _tensorflow_serving(versions: _Versions) -> Iterator[Metric]:
    models: dict[str, Counter[Any]] = defaultdict(Counter)
    for (name, _), counts in versions:
        models[name].update(counts)
    prefix = ":tensorflow:serving:"
    requests = UnknownMetricFamily(f"{prefix}request_count", "Requests.", labels=["model_name", "status"])
    latency, runtime = (
        HistogramMetricFamily(f"{prefix}{name}_latency", "Microseconds.", labels=["model_name", "API", last])
        for name, last in (("request", "entrypoint"), ("runtime", "runtime"))
    )
    for name, counts in models.items():
        for code, count in select(counts, "status").items():
            requests.add_metric([name, code], count)
        for key in select(counts, "request ns"):
            latency.add_metric([name, *key], *_histogram(counts, "request", key, unit_ns=1e3))
        for api in select(counts, "runtime ns"):
            runtime.add_metric([name, api.capitalize(), "graphkiln"], *_histogram(counts, "runtime", api, unit_ns=1e3))
    yield from (requests, latency, runtime)


def _own(versions: _Versions) -> Iterator[Metric]:
    stages = HistogramMetricFamily(
        "graphkiln_stage_seconds", "A request's time in each stage.", labels=[*_LABELS, "stage"]
    )
    steps = CounterMetricFamily("graphkiln_step_seconds", "Time in each step of an engine.", labels=[*_LABELS, "step"])
    for labels, counts in versions:
        for stage in select(counts, "stage ns"):
            stages.add_metric([*labels, stage], *_histogram(counts, "stage", stage, unit_ns=1e9))
        for step, total in select(counts, "step ns").items():
            steps.add_metric([*labels, step], total / 1e9)
    yield from (stages, steps)


def _histogram(counts: Counter[Any], kind: str, key: Any, unit_ns: float) -> tuple[list[tuple[str, float]], float]:
    bounds = [f"{bound / unit_ns:g}" for bound in BUCKETS_NS] + ["+Inf"]
    totals = accumulate(counts[kind, key, index] for index in range(len(bounds)))
    return list(zip(bounds, totals, strict=True)), counts[f"{kind} ns", key] / unit_ns
