"""The server side of the link to each sidecar.

`link_handler` receives on each `connection`. `ingest` stores records, within `quota`. `status_publisher` sends
leases, locks and answers. `shared_state` sends what sessions share: a job's labels and usage, and the
writes to stores.
"""
