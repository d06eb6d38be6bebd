def counter_names():
    """Nothing falls back to the host here."""
    return []
