"""Prometheus's view of the status and the tallies. `docs/metrics.md` lists it all."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import accumulate

from prometheus_client import PROCESS_COLLECTOR, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.utils import floatToGoString

from nexamux.server.tallies import BOUNDS, Latencies, Tally
from nexamux.status import Status

_Family = type[CounterMetricFamily | GaugeMetricFamily]

# Each is named after the field of the status that holds it.
_OF_DEVICES: list[tuple[str, _Family, str]] = [
    ("budget_bytes", GaugeMetricFamily, "The cap on weights, KV and scratch."),
    ("used_bytes", GaugeMetricFamily, "What is charged to the budget."),
    ("peak_bytes", GaugeMetricFamily, "The most that has been charged."),
    ("kv_bytes", GaugeMetricFamily, "KV on the device."),
    ("scratch_bytes", GaugeMetricFamily, "Scratch on the device."),
    ("host_budget_bytes", GaugeMetricFamily, "The cap on RAM, which one machine's devices share."),
    ("spilled_bytes", GaugeMetricFamily, "KV that waits in RAM."),
    ("staged_bytes", GaugeMetricFamily, "Weights that wait in pinned RAM."),
    ("paged_in_bytes", CounterMetricFamily, "Weights brought in."),
    ("evicted_bytes", CounterMetricFamily, "Weights given up."),
]
_OF_NODES: list[tuple[str, _Family, str]] = [
    ("hop_seconds", GaugeMetricFamily, "An empty round trip, when it joined."),
    ("link_bytes_per_second", GaugeMetricFamily, "The link's speed, when it joined."),
    ("cache_bytes", GaugeMetricFamily, "Fetched weights on its disk."),
    ("cache_budget_bytes", GaugeMetricFamily, "The cap on those."),
    ("fetched_bytes", CounterMetricFamily, "Weights sent to it since it joined."),
]
_OF_MODELS: list[tuple[str, _Family, str]] = [
    ("weight_bytes", GaugeMetricFamily, "What all of the weights take."),
    ("resident_bytes", GaugeMetricFamily, "Weights that are resident."),
    ("kv_bytes", GaugeMetricFamily, "KV on devices, in use or kept."),
    ("spilled_bytes", GaugeMetricFamily, "KV that waits in RAM."),
    ("running", GaugeMetricFamily, "Sequences that are running."),
    ("queued", GaugeMetricFamily, "Sequences that are waiting."),
    ("replicas", GaugeMetricFamily, "Copies that a cluster runs."),
    ("paged_in_bytes", CounterMetricFamily, "Weights brought in."),
    ("prefilled_tokens", CounterMetricFamily, "Prompt tokens computed."),
    ("generated_tokens", CounterMetricFamily, "Tokens generated."),
]


@dataclass(frozen=True, slots=True)
class Snapshot:
    status: Status
    tallies: Mapping[str, Tally]

    def render(self) -> bytes:
        return generate_latest(self)

    def collect(self) -> Iterator[Metric]:
        yield from self._of_status()
        yield from self._of_nodes()
        yield from self._of_tallies()
        yield from PROCESS_COLLECTOR.collect()

    def _of_status(self) -> Iterator[Metric]:
        for name, kind, text in _OF_DEVICES:
            family = kind(f"nexamux_device_{name}", text, labels=["device", "name", "backend", "node"])
            for index, device in enumerate(self.status.devices):
                labels = [str(index), device.name, device.backend, *filter(None, [device.node])]
                family.add_metric(labels, getattr(device, name))
            yield family
        for name, kind, text in _OF_MODELS:
            family = kind(f"nexamux_model_{name}", text, labels=["model"])
            for model in self.status.models:
                family.add_metric([model.name], getattr(model, name))
            yield family
        yield GaugeMetricFamily("nexamux_rejected_files", "Files not served.", len(self.status.rejected))

    def _of_nodes(self) -> Iterator[Metric]:
        nodes = self.status.nodes
        up = GaugeMetricFamily("nexamux_node_up", "1 if it can be used.", labels=["node"])
        for node in nodes:
            up.add_metric([node.name], node.state == "up")
        yield up
        for name, kind, text in _OF_NODES:
            family = kind(f"nexamux_node_{name}", text, labels=["node"])
            for node in nodes:
                family.add_metric([node.name], getattr(node, name))
            yield family

    def _of_tallies(self) -> Iterator[Metric]:
        requests = _counter("requests", "HTTP calls that have ended.", "route", "status")
        seconds = _counter("model_phase_seconds", "Where requests' time went.", "phase")
        prompt = _counter("model_prompt_tokens", "Prompt tokens, reused or not.")
        cached = _counter("model_cached_tokens", "Prompt tokens whose KV was reused.")
        first = _histogram("model_first_token_seconds", "From joining the queue to the first token.")
        between = _histogram("model_between_tokens_seconds", "Each request's mean gap between tokens.")
        for model, tally in self.tallies.items():
            for (route, status), count in tally.requests.items():
                requests.add_metric([model, route, str(status)], count)
            for phase, total in tally.seconds.items():
                seconds.add_metric([model, phase], total)
            if model:
                prompt.add_metric([model], tally.prompt_tokens)
                cached.add_metric([model], tally.cached_tokens)
                _add_latencies(first, model, tally.first_token)
                _add_latencies(between, model, tally.between_tokens)
        yield from (requests, seconds, prompt, cached, first, between)


def _counter(name: str, text: str, *labels: str) -> CounterMetricFamily:
    return CounterMetricFamily(f"nexamux_{name}", text, labels=["model", *labels])


def _histogram(name: str, text: str) -> HistogramMetricFamily:
    return HistogramMetricFamily(f"nexamux_{name}", text, labels=["model"])


def _add_latencies(family: HistogramMetricFamily, model: str, latencies: Latencies) -> None:
    buckets = list(zip(map(floatToGoString, BOUNDS), accumulate(latencies.counts), strict=True))
    family.add_metric([model], buckets, latencies.seconds)
