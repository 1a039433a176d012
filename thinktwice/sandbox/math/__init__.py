"""Parsing and comparing maths with SymPy. Imported only inside a worker."""
