import json
import random
import re
import subprocess

import pytest
import yaml
from click.testing import CliRunner

from outgate_cli.main import main
from tests.support.prerequisites import require_program

POLICY = "{apiVersion: outgate.dev/v1alpha1, kind: AgentPolicy, metadata: {name: p}, spec: {serviceAccounts: [agent]}}"
SPEC = {"serviceAccountName": "agent", "containers": [{"name": "agent", "image": "agent:1"}]}
TEMPLATE = {"metadata": {"labels": {"outgate.dev/policy": "p"}}, "spec": SPEC}


@pytest.fixture
def inject(tmp_path):
    (tmp_path / "policy.yaml").write_text(POLICY)

    def run(manifest, *options):
        text = manifest if isinstance(manifest, str) else yaml.safe_dump_all(manifest)
        return CliRunner().invoke(main, ["inject", "-f", str(tmp_path / "policy.yaml"), *options, "-"], input=text)

    return run


def test_workloads_are_injected_and_other_objects_are_unchanged(inject):
    service = {"kind": "Service", "spec": {"ports": [{"port": 80}]}}
    job = {"kind": "Job", "spec": {"template": TEMPLATE}}
    result = inject([{"kind": "Pod", **TEMPLATE}, job, {"kind": "CronJob", "spec": {"jobTemplate": job}}, service])
    assert result.stdout.count("name: outgate-sidecar") == 3
    assert list(yaml.safe_load_all(result.stdout))[-1] == service
    assert inject(result.stdout).stdout == result.stdout


def test_sandbox_is_injected(inject):
    assert "name: outgate-sidecar" in inject([{"kind": "Sandbox", "spec": {"podTemplate": TEMPLATE}}]).stdout


def read_with_kubectl(text):
    command = [require_program("kubectl"), "patch", "--local", "-f-", "--type=merge", "--patch={}", "--output=json"]
    return json.loads(subprocess.check_output(command, input=text, text=True))


def test_kubectl_reads_the_same_values_from_the_output_as_from_the_input(inject):
    generator = random.Random(1)
    scalars = {"".join(generator.choices("0011789_.eE+-xob:", k=generator.randint(1, 5))) for _ in range(3000)}
    scalars = sorted(text for text in scalars if not re.search(r":$|^-$|[eE]\D*\d_*\d", text))
    scalars += ["y", "N", "yes", "Off", "tRUE", "~", "null", "1e-4", "0o17", "0X1F", "1:30", "2027-01-07", "=", "1e3"]
    items = "".join(f'  - {text}\n  - "{text}"\n' for text in scalars)
    document = (
        f"apiVersion: a.test/v1\nkind: Data\nmetadata: {{name: d}}\nkeys: {{y: 1, 'n': 2, 0x10: 3}}\nvalues:\n{items}"
    )
    output = inject(f"{json.dumps({'kind': 'Pod', **TEMPLATE})}\n---\n{document}").stdout.partition("\n---\n")[2]
    actual, expected = read_with_kubectl(output), read_with_kubectl(document)
    pairs = zip(map(repr, actual["values"]), map(repr, expected["values"]), strict=True)
    assert [pair for pair in pairs if pair[0] != pair[1]] == []
    assert actual["keys"] == expected["keys"]


def test_a_namespaces_label_is_the_default(inject):
    pod = {"kind": "Pod", "metadata": {"namespace": "n"}, "spec": SPEC}
    namespace = {"kind": "Namespace", "metadata": {"name": "n", **TEMPLATE["metadata"]}}
    assert "outgate-sidecar" in inject([namespace, pod]).stdout
    assert "outgate-sidecar" in inject([pod], "--namespace-default", "p").stdout


def test_unlabelled_pod_is_unchanged_with_a_warning(inject):
    pod = {"kind": "Pod", "spec": SPEC | {"serviceAccountName": "other"}}
    result = inject([pod])
    assert yaml.safe_load(result.stdout) == pod
    assert "no label outgate.dev/policy" in result.stderr


@pytest.mark.parametrize(
    ("manifest", "reason"),
    [
        ([{"kind": "Pod", **TEMPLATE, "spec": SPEC | {"hostNetwork": True}}], "hostNetwork"),
        ([{"kind": "Pod", "spec": SPEC}], "cannot run a pod without the sidecar"),
        ([{"kind": "Pod", "metadata": {"labels": {"outgate.dev/policy": "q"}}, "spec": SPEC}], 'no AgentPolicy "q"'),
        ([{"kind": "Pod", **TEMPLATE, "spec": SPEC | {"volumes": ["data"]}}], "wrong type"),
        ([{"kind": "Job", "spec": {}}], "spec.template.spec.containers is missing"),
        ([{"kind": "Service"}], "holds no pod"),
        ("- a list", "not a Kubernetes object"),
        ("kind: [", "not valid YAML"),
    ],
)
def test_a_refusal_exits_1_with_the_reason_and_prints_no_manifest(inject, manifest, reason):
    result = inject(manifest)
    assert (result.exit_code, result.stdout) == (1, "")
    assert reason in result.stderr
