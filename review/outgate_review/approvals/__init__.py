"""The life cycle of an approval: submission by a sidecar, votes by users, and formatting for display.

An approval is *pending* until it is *resolved* as approved, denied or expired. *Sanitized* text is bounded in length
and has its control characters escaped.
"""
