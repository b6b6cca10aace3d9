"""Recovers attention from `softmax(f(q @ k)) @ v` as its last product is recorded, before differentiation."""
