"""The public operations, one family to a module. Each is written once, over the primitives."""
