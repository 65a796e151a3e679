"""Generates the pages under docs/reference from the code. `make reference` writes them, and a test fails on drift."""
