"""Parameters that are DTensors, and sums between ranks."""
