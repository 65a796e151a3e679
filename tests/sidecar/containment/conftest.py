from tests.sidecar.http.conftest import client, http_env, pki  # noqa: F401
