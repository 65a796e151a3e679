"""The chart's alerts and dashboards."""

import json

import yaml

from tests.support.prerequisites import ROOT

CHART_FILES = ROOT / "charts/outgate/files"
ALERTS = [
    rule for group in yaml.safe_load((CHART_FILES / "alerts.yaml").read_text())["groups"] for rule in group["rules"]
]
DASHBOARDS = {path.stem: json.loads(path.read_text()) for path in sorted(CHART_FILES.glob("dashboards/*.json"))}


def get_panel_queries(**variables):
    """Yield the title and expression of each panel's queries, with Grafana's variables substituted."""
    values = {
        "__rate_interval": "1m",
        "__interval": "1m",
        "__range": "1h",
        "namespace": ".+",
        "policy": ".+",
    } | variables
    for name, dashboard in DASHBOARDS.items():
        for panel in dashboard["panels"]:
            for target in panel.get("targets", []):
                expression = target["expr"]
                for variable, value in values.items():
                    expression = expression.replace(f"${variable}", value)
                yield f"{name}: {panel['title']} ({target['refId']})", expression
