import json
import re
import subprocess
from itertools import combinations
from pathlib import Path

import pytest
import yaml

from docs.generator.metrics import list_metrics
from outgate.reasons import Reason
from tests.operator.test_chart import render_objects
from tests.support.monitoring import ALERTS, CHART_FILES, DASHBOARDS, get_panel_queries
from tests.support.prerequisites import ROOT, require_program

# BaseLoader prevents 0x60 from being parsed as a number.
CASES = yaml.load(Path(__file__).with_name("alerts.yaml").read_text(), yaml.BaseLoader)
METRIC_NAMES = {row[0].strip("`") for rows in list_metrics().values() for row in rows}


def run_promtool(tmp_path, subcommand, document):
    (tmp_path / "file.yaml").write_text(json.dumps(document))
    result = subprocess.run(
        [require_program("promtool"), subcommand, "rules", tmp_path / "file.yaml"], capture_output=True, text=True
    )
    assert result.returncode == 0, result.stdout + result.stderr


def make_scenario(series, expression, minutes, expected):
    return {
        "interval": "30s",
        "input_series": [{"series": name, "values": values} for name, values in series.items()],
        "promql_expr_test": [{"expr": expression, "eval_time": f"{at}m", "exp_samples": expected} for at in minutes],
    }


def run_scenarios(tmp_path, *scenarios):
    run_promtool(tmp_path, "test", {"rule_files": [str(CHART_FILES / "alerts.yaml")], "tests": scenarios})


@pytest.mark.parametrize("rule", ALERTS, ids=lambda rule: rule["alert"])
def test_alert_fires_only_on_its_failure_condition(rule, tmp_path):
    name, case = rule["alert"], CASES[rule["alert"]]
    firing = f'sum without (alertname, alertstate, severity) (ALERTS{{alertname="{name}", alertstate="firing"}})'
    labels = case.get("labels", {})
    label_text = ", ".join(f'{key}="{value}"' for key, value in labels.items())
    run_scenarios(
        tmp_path,
        make_scenario(case["fires"], firing, [30], [{"labels": f"{{{label_text}}}", "value": 1}]),
        make_scenario(case["quiet"], firing, range(31), []),
    )
    assert set(re.findall(r"\$labels\.(\w+)", rule["annotations"]["summary"])) <= set(labels)


def test_single_event_alert_resolves_automatically(tmp_path):
    series = {'outgate_review_refused_total{reason="forged"}': "_x10 1x60"}
    count = 'count(ALERTS{alertname="OutgateForgedDecision"})'
    run_scenarios(
        tmp_path,
        make_scenario(series, count, [6, 14], [{"labels": "{}", "value": 1}]),
        make_scenario(series, count, [16, 30], []),
    )


def test_dashboard_total_includes_new_and_stale_series(tmp_path):
    refusals = 'outgate_decisions_total{{namespace="team", policy="p", effect="deny", pod="{}"}}'.format
    series = {refusals("old"): "100x50 103x10", refusals("new"): "_x50 1x10", refusals("gone"): "_x45 20 stale"}
    expression = dict(get_panel_queries(__range="10m"))["teams: Refusals (A)"]
    run_scenarios(tmp_path, make_scenario(series, expression, [30], [{"labels": "{}", "value": 24}]))


def test_each_alert_links_to_its_own_entry_in_the_runbook():
    entries = re.findall(r"^### (\w+)$", (ROOT / "docs/runbook.md").read_text(), re.MULTILINE)
    assert entries == [rule["alert"] for rule in ALERTS] == list(CASES)
    for rule in ALERTS:
        assert rule["annotations"]["runbook_url"] == f"docs/runbook.md#{rule['alert'].lower()}"


def test_every_dashboard_query_parses(tmp_path):
    rules = [{"record": f"query_{number}", "expr": item} for number, (_, item) in enumerate(get_panel_queries())]
    run_promtool(tmp_path, "check", {"groups": [{"name": "dashboards", "rules": rules}]})


@pytest.mark.parametrize("name", DASHBOARDS)
def test_panels_have_unique_ids_and_do_not_overlap(name):
    panels = DASHBOARDS[name]["panels"]
    assert len({panel["id"] for panel in panels}) == len(panels)
    positions = [panel["gridPos"] for panel in panels]
    assert all(position["x"] + position["w"] <= 24 for position in positions)
    for a, b in combinations(positions, 2):
        assert any(a[at] + a[size] <= b[at] or b[at] + b[size] <= a[at] for at, size in ("xw", "yh"))
    assert {panel["datasource"]["uid"] for panel in panels if panel["type"] != "row"} == {"${datasource}"}


def test_alerts_and_dashboards_use_only_metrics_and_reasons_that_exist():
    expressions = [*(rule["expr"] for rule in ALERTS), *(item for _, item in get_panel_queries())]
    assert {name.removesuffix("_bucket") for name in re.findall(r"outgate_\w+", " ".join(expressions))} <= METRIC_NAMES
    reasons = re.findall(r'outgate_decisions_total\{\s*reason=~?"(.*?)"', " ".join(expressions))
    assert reasons and set("|".join(reasons).split("|")) <= set(Reason)


def test_chart_renders_monitoring_objects_only_when_enabled():
    added = render_objects(
        "monitoring.enabled=true", "monitoring.labels.release=main", "monitoring.runbookUrl=https://w.test"
    )
    for key in render_objects():
        del added[key]
    assert sorted(kind for kind, _ in added) == ["ConfigMap"] * 2 + ["PodMonitor"] * 2 + ["PrometheusRule"]
    assert all(item["metadata"]["labels"]["release"] == "main" for item in added.values())
    for name, dashboard in DASHBOARDS.items():
        config_map = added["ConfigMap", f"outgate-dashboard-{name}"]
        assert config_map["metadata"]["labels"]["grafana_dashboard"] == "1"
        assert json.loads(config_map["data"][f"outgate-{name}.json"]) == dashboard
    shipped = [rule for group in added["PrometheusRule", "outgate"]["spec"]["groups"] for rule in group["rules"]]
    assert shipped == json.loads(json.dumps(ALERTS).replace("docs/runbook.md", "https://w.test"))
