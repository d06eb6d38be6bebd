"""InfiniBand and RoCE ports: their states, and their error counters."""
