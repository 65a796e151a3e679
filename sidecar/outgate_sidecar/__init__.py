"""The sidecar: the proxy through which all of an agent pod's outbound traffic passes.

`listener` accepts a connection, and `dispatcher` selects its front end: `http`, `ssh` or `tcp`. A front end parses the
connection into actions and passes each to `gate`, which decides it and records it in `session`. `sidecar` constructs
these components, and `pod` runs them in a pod. Start reading at `gate/gate.py`.
"""
