"""Protocol-independent networking.

On the agent's side: `dns`, `synthetic_addresses`, `ca` and `trust_files`. On the upstream side: `dialer`. On both:
`sockets` and `tls`.
"""
