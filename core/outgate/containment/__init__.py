"""Restrictions on what a rule permits: tasks, budgets, flows, guards and signals. None can relax a decision.

`compiler` builds them from a policy, and `evaluation` applies them to each action. A *label* is a taint that a session
gains from a response, and a *flow* restricts a session that has certain labels. A *guard* selects request values that
must be *vouched* for: present in the task, or in a response field listed under `vouches`. That response is the value's
*voucher*. A *signal* is a content detector that can require approval. The *response history* retains recent responses,
from which `provenance` finds the source of a value.
"""
