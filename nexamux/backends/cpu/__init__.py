"""Runs programs on the C kernels, reading weights in place from the mapped file."""
