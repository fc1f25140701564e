"""What generated optimizers run on. It imports only torch and the standard library.

`core` imports none of the other folders, which attach at its seams. `optgen generate`
copies out the modules that its output imports, or joins them into one file. So they
import each other by relative name, and no two of them define the same top-level name.
"""
