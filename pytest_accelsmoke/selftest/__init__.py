"""`accelsmoke selftest`: on a known-good node, whether this tool is right there."""
