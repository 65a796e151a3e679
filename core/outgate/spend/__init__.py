"""Metering of model calls: what a request may use, what its response reports, and what that costs.

A rule with `meter` makes each of its requests a *call*. Under a budget, the most that the call may use is *reserved*
before it is sent. When it ends, the reservation is *settled*: replaced by the usage that the provider reported.
"""
