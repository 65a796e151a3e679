"""Pod validation and sidecar injection, as functions without I/O.

`injection` is the entry point. It rejects a pod through `validation`, changes its containers through `hardening` and
`probes`, and adds those of `sidecar_spec`. `verification` checks the result after all other webhooks.

A pod stays a JSON dict throughout, so unknown fields are preserved. An *agent container* is any container that Outgate
did not inject, including init and ephemeral (debug) containers.
"""
