"""The last stage: from source text to files."""
