"""Outgate and its peers in one pod, with one client and one upstream, and TLS on both legs."""
