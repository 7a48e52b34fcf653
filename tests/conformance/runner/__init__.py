"""Runs scenarios on the kernel and under a wrapper, and compares what they record."""
