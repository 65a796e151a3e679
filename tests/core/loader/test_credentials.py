import msgspec
import pytest
import yaml

from outgate.loader.credentials import validate_credentials
from outgate.model.spec import Spec
from outgate.policy.findings import FindingCollector

VALID_CREDENTIAL = "{name: api, vault: {mount: kv, path: a/b, key: token}, inject: {bearer: {}}}"


def collect_findings(change="{}", **spec):
    fields = {"vault": {"role": "agent"}, "credentials": [yaml.safe_load(VALID_CREDENTIAL) | yaml.safe_load(change)]}
    report = FindingCollector()
    validate_credentials(msgspec.convert(fields | spec, Spec), report)
    return report.findings


def get_only_error(change="{}", **spec):
    (finding,) = collect_findings(change, **spec)
    assert finding.error
    return str(finding)


def build_rules(**fields):
    return [{"name": "r", "hosts": ["api.test"], "credential": "api", **fields}]


@pytest.mark.parametrize(
    "change",
    [
        "{}",
        "vault: {mount: team/kv, path: data/x y/me@example.com, key: a, kvVersion: 1, namespace: a/b}",
        "vault: {mount: db, path: creds/read, key: password, dynamic: {}}",
        "{vault: {mount: ssh, signRole: deploy}, inject: null}",
        "{vault: {mount: kv, path: key}, inject: null}",
        "{vault: {mount: kv, path: aws}, inject: {aws: {service: s3, region: us-east-1}}}",
        "inject: {basic: {username: ''}}",
        "inject: {header: {name: Authorization, prefix: 'Token '}}",
        "inject: {oauth2: {tokenUrl: 'http://127.0.0.1:81/token?tenant=1', clientId: a, scopes: [api://x/.default]}}",
        "{env: API_KEY, placeholder: sk-ant-000}",
    ],
)
def test_valid_credential_has_no_findings(change):
    assert collect_findings(change) == []


@pytest.mark.parametrize("path", ["", "/a", "a/", "a//b", "team/../other", "a/.", "a/*", "a/+/b", "a?b", "%2e", "a\n"])
@pytest.mark.parametrize("field", ["mount", "path", "namespace"])
def test_ambiguous_vault_path_is_rejected(field, path):
    source = {"mount": "kv", "path": "a", "key": "token", field: path}
    assert get_only_error(yaml.safe_dump({"vault": source})).startswith(f"credentials[0].vault.{field}: {path!r}")


@pytest.mark.parametrize(
    ("change", "start"),
    [
        ("vault: {mount: auth/token, path: lookup-self, key: id}", "vault.mount"),
        ("vault: {mount: kv, key: a}", "vault.path"),
        ("vault: {mount: kv, path: a}", "vault.key"),
        ("vault: {mount: db, path: a, key: a, dynamic: {}, kvVersion: 1}", "vault.kvVersion"),
        ("{vault: {mount: ssh, signRole: a/b}, inject: null}", "vault.signRole"),
        ("{vault: {mount: ssh, signRole: a, path: b}, inject: null}", "vault.path"),
        ("vault: {mount: ssh, signRole: a}", "inject"),
        ("inject: {}", "inject"),
        ("inject: {bearer: {}, query: {name: key}}", "inject"),
        ("inject: {basic: {}}", "inject.basic"),
        ("inject: {basic: {username: 'a:b'}}", "inject.basic.username"),
        ("inject: {header: {name: 'x key'}}", "inject.header.name"),
        ("inject: {header: {name: Host}}", "inject.header.name"),
        ('inject: {header: {name: x, prefix: "a\\r\\nb: "}}', "inject.header.prefix"),
        ("inject: {query: {name: 'a&b'}}", "inject.query.name"),
        ("inject: {oauth2: {tokenUrl: 'http://id.test/token', clientId: a}}", "inject.oauth2.tokenUrl"),
        ("inject: {oauth2: {tokenUrl: 'https://a:b@id.test/', clientId: a}}", "inject.oauth2.tokenUrl"),
        ("inject: {oauth2: {tokenUrl: 'https://id.test:0/', clientId: a}}", "inject.oauth2.tokenUrl"),
        ("inject: {oauth2: {tokenUrl: 'https://id.test/'}}", "inject.oauth2"),
        ("inject: {oauth2: {tokenUrl: 'https://id.test', clientId: a, scopes: [a b]}}", "inject.oauth2.scopes[0]"),
        (
            "inject: {oauth2: {tokenUrl: 'https://id.test', clientId: a, parameters: {scope: a}}}",
            "inject.oauth2.parameters.scope",
        ),
        ("inject: {githubApp: {appId: 0, installationId: 1}}", "inject.githubApp.appId"),
        ("inject: {githubApp: {appId: 1, installationId: 1, repositories: [a/b]}}", "inject.githubApp.repositories[0]"),
        ("inject: {aws: {service: s3, region: ''}}", "inject.aws.region"),
        ("replaces: {headers: [content-length]}", "replaces.headers[0]"),
        ("{inject: {sshPassword: {}}, replaces: {query: [a]}}", "replaces"),
        ("env: 1KEY", "env"),
        ("env: SSL_CERT_FILE", "env"),
        ("env: https_proxy", "env"),
        ("placeholder: sk-000", "placeholder"),
        ("{env: KEY, placeholder: $(OTHER)}", "placeholder"),
    ],
)
def test_credential_error_has_field_path(change, start):
    assert get_only_error(change).startswith(f"credentials[0].{start}: ")


@pytest.mark.parametrize(
    ("field", "value"),
    [("role", ""), ("authMount", "auth/kubernetes"), ("authMount", "../x"), ("refresh", "5m"), ("refresh", "10ms")],
)
def test_invalid_vault_login_is_rejected(field, value):
    assert get_only_error(vault={"role": "agent", field: value}).startswith(f"vault.{field}: ")


def test_policy_without_vault_role_gets_only_warning():
    (finding,) = collect_findings(vault=None)
    assert (finding.field, finding.error) == (("vault",), False)


def test_conflicting_placeholders_for_variable_are_rejected():
    first = yaml.safe_load(VALID_CREDENTIAL) | {"env": "KEY"}
    assert collect_findings(credentials=[first, first | {"name": "b"}]) == []
    assert get_only_error(credentials=[first, first | {"name": "b", "placeholder": "x"}]).startswith(
        "credentials[1].env"
    )


def test_number_of_credentials_is_limited():
    assert "256" in get_only_error(credentials=[yaml.safe_load(VALID_CREDENTIAL)] * 257)


def test_credential_kind_for_other_protocol_is_rejected():
    assert get_only_error("inject: null", http=build_rules()).startswith("http[0].credential: ")
    assert get_only_error(ssh=build_rules()).startswith("ssh[0].credential: ")
    assert "cleartext" in get_only_error("inject: {clientCertificate: {}}", http=build_rules(hosts=["http://api.test"]))


@pytest.mark.parametrize(
    ("change", "rule", "expected_message"),
    [
        ("{}", {"credential": ["api", "api"]}, "both go in the header authorization"),
        ("{}", {"issuedTokens": {"hosts": ["*"]}}, "any host"),
        ("{}", {"issuedTokens": {"hosts": ["api.test"], "fields": ["token["]}}, "not a JSONPath"),
        ("inject: {message: {field: $.d.token}}", {}, "upgrade: true"),
        ("inject: {basic: {username: a, secretAsUsername: true}}", {}, "exactly one"),
        (
            "{vault: {mount: kv, path: a, kvVersion: 1}, "
            "inject: {oauth2: {tokenUrl: 'https://id.test', clientId: a, refreshTokenKey: refresh}}}",
            {},
            "KV 2",
        ),
    ],
)
def test_unusable_combination_is_rejected(change, rule, expected_message):
    assert expected_message in get_only_error(change, http=build_rules(**rule))


def test_cleartext_beyond_loopback_gets_a_warning():
    (finding,) = collect_findings(
        http=build_rules(hosts=["http://api.test", "http://127.0.0.1:81", "http://localhost"])
    )
    assert not finding.error
    assert "http://api.test" in finding.message


@pytest.mark.parametrize(
    "rule_fields",
    [
        {},
        {"paths": ["/repos/acme/*/issues"]},
        {"paths": ["/repos/**/issues"]},
        {"paths": ["/repos/acme/{task.repo}/**"]},
        {"paths": ["/repos/acme/widget/**", "/graphql"]},
        {"git": {"repos": ["acme/*"], "fetch": True}},
    ],
)
def test_installation_token_without_literal_repository_requires_explicit_wildcard(rule_fields):
    app = "inject: {githubApp: {appId: 1, installationId: 1, repositories: %s}}"
    assert "names no repository" in get_only_error(app % "[]", http=build_rules(**rule_fields))
    assert collect_findings(app % "['*']", http=build_rules(**rule_fields)) == []


def test_rule_outside_credential_repositories_is_rejected():
    app = "inject: {githubApp: {appId: 1, installationId: 1, repositories: [widget]}}"
    assert '"gadget"' in get_only_error(app, http=build_rules(paths=["/repos/acme/gadget/**"]))
