from optgen.specs import AdamW, cautious

CautiousAdamW = AdamW.patched(cautious)
