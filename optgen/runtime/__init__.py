"""What is the same for every optimizer. It imports only torch and the standard library.

`optgen generate` copies this package out, so its modules import each other by relative
name, and no two of them define the same top-level name.
"""
