"""Code that is kept only so that old pickles open."""
