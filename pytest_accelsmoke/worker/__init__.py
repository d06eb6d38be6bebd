"""What runs inside a worker process: loading torch, a check, a drill."""
