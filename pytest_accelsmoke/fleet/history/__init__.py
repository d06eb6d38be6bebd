"""What many runs show that one cannot: devices that fail again and again, or that wear out."""
