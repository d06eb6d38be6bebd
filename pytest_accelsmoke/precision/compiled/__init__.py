"""Compares what torch.compile compiled with the same graph run eagerly."""
