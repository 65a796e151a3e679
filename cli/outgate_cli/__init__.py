"""The `outgate` command.

`main` dispatches to one module in `commands`. The other modules and packages hold logic that commands share. A *local
deployment* is a sidecar and a review service that run on this machine, without a cluster; its *state directory*
(`--state`) holds review's database and keys.
"""
