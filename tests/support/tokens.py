"""Generated tokens in their issuers' formats, so that the repository holds nothing that a secret scanner reports."""

import random
import string

import pytest


def generate_text(length: int) -> str:
    return "".join(random.Random(length).choices(string.ascii_letters + string.digits, k=length))


INSTALLATION_TOKEN = f"ghs_123456_eyJ{generate_text(33)}.eyJ{generate_text(300)}.{generate_text(80)}-_x"

TOKEN_SAMPLES = [
    pytest.param(template, token, id=(template % token)[:20])
    for template, token in [
        *((" %s.", f"gh{kind}_{generate_text(36)}") for kind in "pousr"),
        ('"%s"', INSTALLATION_TOKEN),
        ("x-access-token:%s@host", f"github_pat_{generate_text(22)}_{generate_text(59)}"),
        ('{"temp_clone_token": "%s"}', generate_text(29).upper()),
        ("%s\n", f"glpat-{generate_text(20)}"),
        ("%s\n", f"glrt-{generate_text(40)}.01.{generate_text(9).lower()}"),
        ("%s", f"xoxb-1234567890-1234567890123-{generate_text(24)}"),
        ("%s", f"xoxe.xoxp-1-{generate_text(160)}"),
        ("%s", f"xapp-1-A0123456789-1234567890-{generate_text(64)}"),
        ("%s", f"sk-ant-api03-{generate_text(93)}AA"),
        ("%s", f"sk-proj-{generate_text(120)}"),
        ("%s", f"sk-{generate_text(48)}"),
        ("%s", f"hf_{generate_text(34)}"),
        ("%s", f"sk_live_{generate_text(99)}"),
        ("%s", f"whsec_{generate_text(32)}"),
        ("key=%s&", f"AIza{generate_text(35)}"),
        ("%s", f"ya29.c.{generate_text(200)}"),
        ("<SecretAccessKey>%s</", f"{generate_text(20)}/+{generate_text(18)}"),
        ("aws_secret_access_key = %s", generate_text(40)),
        ('"SessionToken": "%s"', f"{generate_text(300)}/+{generate_text(400)}=="),
        ("%s", f"hvs.{generate_text(24)}"),
        ("%s", f"npm_{generate_text(36)}"),
        ("%s", f"pypi-AgE{generate_text(150)}"),
        (
            "-----BEGIN EC PRIVATE KEY-----%s-----END EC PRIVATE KEY-----\n",
            f"\n{generate_text(64)}\n{generate_text(40)}\n",
        ),
    ]
]
