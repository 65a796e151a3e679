"""Reads a git push before it is sent, on either transport."""
