"""From what users pass to checked operands, with clear errors on the way."""
