"""The single-tensor and foreach implementations: eager code that works in place."""
