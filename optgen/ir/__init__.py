"""The second stage: the intermediate representation and its passes."""
