"""The plain back end: one module that stands alone, as a person would write it."""
