import pytest

from tests.support.policies import compile_http_policy, decide_request

GRPC = {"content-type": "application/grpc+proto"}
ALLOWING = compile_http_policy("grpc: {services: [acme.v1.Books], methods: [Get*]}, class: read")
DROP = "grpc: {services: [acme.*.Books], methods: [Drop]}"
DENYING = compile_http_policy("methods: ['*'], class: write", f"effect: deny, {DROP}")
APPROVING = compile_http_policy(f"effect: approve, class: write, {DROP}", "methods: ['*'], class: write")


def test_call_is_decided_before_body_is_complete():
    decision = decide_request(ALLOWING, "POST /acme.v1.Books/GetBook", headers=GRPC, complete=False)
    assert (decision.effect, [part.summary for part in decision.parts]) == ("allow", ["the call acme.v1.Books/GetBook"])


def test_only_grpc_to_listed_service_is_allowed():
    assert decide_request(ALLOWING, "POST /acme.v1.Users/GetUser", headers=GRPC).effect == "deny"
    assert decide_request(ALLOWING, "POST /acme.v1.Books/GetBook", {}).effect == "deny"
    assert decide_request(DENYING, "POST /acme.v1.Books/Add", headers=GRPC).effect == "allow"


@pytest.mark.parametrize("policy", [ALLOWING, DENYING, APPROVING], ids=["allow", "deny", "approve"])
def test_variants_of_restricted_call_are_not_allowed(policy):
    for line in [
        *(
            f"POST /acme.v1.Books/{end}"
            for end in ("Drop", "drop", "%44rop", "Drop/", "Drop?x", "Drop;x", "GetBook/../Drop")
        ),
        *(f"POST /{start}Drop" for start in ("/acme.v1.Books/", "acme.v1.Books%2F", "twirp/acme.v1.Books/")),
        "GET /acme.v1.Books/Drop?connect=v1",
    ]:
        for kind in ("application/grpc", "application/grpc-web-text", "application/json"):
            assert decide_request(policy, line, headers={"content-type": kind}).effect != "allow", (line, kind)
