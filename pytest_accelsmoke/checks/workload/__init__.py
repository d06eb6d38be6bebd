"""A varied piece of real training, written as ordinary model code. Only workers import it, since it needs torch.

A part is a function that takes a `Bench` and returns its results by name. It asserts nothing: the judges watch each
operation that it dispatches. `benchmarks/workload_coverage.py` shows which operations of real models are missing.
"""
