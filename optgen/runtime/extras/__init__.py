"""What an optimizer can do besides an ordinary step on dense gradients."""
