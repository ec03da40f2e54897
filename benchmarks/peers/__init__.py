"""The same workloads on other libraries. These run in an environment that has no perdure."""
