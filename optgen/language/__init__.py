"""The first stage: from a spec function's syntax tree to SymPy equations."""
