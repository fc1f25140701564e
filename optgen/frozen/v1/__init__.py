"""The runtime of the classes that release 7f99c5b pickled as their generated source.

`optgen.output.loaded.load_class` points that source's imports here, and nothing else
imports this package. It is never edited, formatted or vendored: a test holds its bytes.
"""
