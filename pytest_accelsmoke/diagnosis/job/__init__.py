"""A model of a job, read from its logs: its processes, what went wrong in each, and what the launcher saw."""
