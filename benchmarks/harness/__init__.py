"""Runs workloads in fresh processes, and reports what the rows find."""
