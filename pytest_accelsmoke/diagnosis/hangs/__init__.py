"""Names the ranks that a hung job waits for, from PyTorch's flight recorder."""
