"""The templates of the routines for matrices. Each is written once, for a `Crew`, and so serves every target."""
