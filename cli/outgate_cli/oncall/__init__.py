"""The review API client and terminal output for `approvals`, `sessions`, `stores`, `lock` and `unlock`."""
