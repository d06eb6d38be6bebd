"""Watches torch's dispatcher and checks single operations against float64 on the host.

The readiness run and `accelsmoke precision` share it. Only `names` and `tolerances` can be imported without torch.
"""
