"""The Kubernetes API client that the operator and review share, built on `kubernetes.aio`.

It is a separate package because the core does no I/O and the two services never import each other.
"""
