"""Every metric, from the objects that the services register with Prometheus."""

from collections.abc import Iterator
from types import ModuleType
from typing import Any

from prometheus_client.metrics import MetricWrapperBase

import outgate_operator.metrics
import outgate_operator.node
import outgate_review.metrics
import outgate_sidecar.credentials.vault.metrics
from docs.generator.markdown import format_table
from outgate_sidecar.telemetry.metrics import GAUGES, Metrics

type Row = tuple[str, str, str, str]


def describe_family(family: Any, label_names: tuple[str, ...]) -> Row:
    name = family.name + ("_total" if family.type == "counter" else "")
    return f"`{name}`", family.type, ", ".join(f"`{label}`" for label in label_names), family.documentation


def describe_module(module: ModuleType) -> list[Row]:
    metrics = [value for value in vars(module).values() if isinstance(value, MetricWrapperBase)]
    return [describe_family(family, metric._labelnames) for metric in metrics for family in metric.describe()]


def describe_sidecar() -> list[Row]:
    metrics = Metrics("")
    for name in GAUGES:
        metrics.add_gauge(name, float)
    return [describe_family(family, family._labelnames) for family in metrics.collect()]


def list_metrics() -> dict[str, list[Row]]:
    """Return the rows of each part."""
    return {
        "Sidecar": describe_sidecar() + describe_module(outgate_sidecar.credentials.vault.metrics),
        "Operator": describe_module(outgate_operator.metrics),
        "Node agent": describe_module(outgate_operator.node),
        "Review": describe_module(outgate_review.metrics),
    }


def generate_page() -> Iterator[str]:
    yield "# Metrics"
    yield (
        "A counter's series begins with its first event. The agent can choose no label value. Every part also serves "
        "the usual `process_*` metrics. [Monitoring](../monitoring.md) says how to scrape them."
    )
    for part, rows in list_metrics().items():
        yield f"## {part}"
        yield format_table(("Metric", "Type", "Labels", "Meaning"), rows)
