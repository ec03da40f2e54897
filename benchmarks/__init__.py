"""The benchmarks. Each module here declares rows with `@row`, beside the workloads that they measure.

A workload is a function, usually async, of a store and its sizes. It checks its own results, and returns
figures by name. A row runs workloads through `Bench`, each in a fresh process, and yields `Finding`s.
"""
