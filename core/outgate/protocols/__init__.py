"""The protocols that a policy can govern, one subpackage each.

`base` is the interface for enforcement, `authoring` the interface for the commands, and `registry` the table of
implementations. This file imports nothing, so that using one protocol's action does not load the others.
"""
