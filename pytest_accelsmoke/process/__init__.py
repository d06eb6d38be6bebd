"""Starting, timing and ending worker processes. Nothing here knows of devices."""
