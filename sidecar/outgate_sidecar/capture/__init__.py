"""Capture: the redirection of all of a pod's traffic to the sidecar.

`rules` renders the nftables ruleset. `installer` loads it from the capture step, an init container, and `node` loads it
from the node instead. `inbound` relays the inbound connections that the policy permits.
"""
