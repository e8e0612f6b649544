"""Tokens a second and memory against context, for `edgeattn bench` and for races with other runtimes."""
