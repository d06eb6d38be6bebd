"""The evidence of a fault in one archive, for a vendor's or a cloud's ticket."""
