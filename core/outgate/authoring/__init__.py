"""Policy authoring without a sidecar. Every result comes from the functions that the sidecar itself decides with.

A *simulation* is a session that does no I/O. A *case* is a sequence of actions with their expected decisions. A
*recorded action* is reconstructed from its record, and its *missing data* is what the record omits. A *replay*
evaluates recorded actions under another policy, and reports *uncertainty* where a decision depends on missing data. A
*suggestion* is a rule generated from recorded actions.
"""
