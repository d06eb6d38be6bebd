"""--accel-group: the checks across nodes, and the search for the node or link at fault."""
