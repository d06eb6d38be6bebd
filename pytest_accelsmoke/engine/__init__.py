"""The readiness run: settings in, record out. Nothing here knows of pytest."""
