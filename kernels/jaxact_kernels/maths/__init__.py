"""The formulas of every row operation, as elementwise functions on tiles."""
