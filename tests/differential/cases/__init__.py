"""Fixed programs in the form of the generated ones, by subject. Each guards against a fault that a search has shown."""
