import gc

# With torch loaded, a full collection takes a second. Here it reaches the ranks too.
gc.set_threshold(50_000, 20, 100)
