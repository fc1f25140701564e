"""The third stage: from the IR to Python, C and Triton source."""
