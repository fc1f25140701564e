"""`optgen explain`: a spec as text or as a typeset algorithm, and what its step costs."""
