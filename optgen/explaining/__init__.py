"""`optgen explain`: a spec as text, and what its step costs."""
