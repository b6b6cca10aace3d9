"""The recorded program: lazy values, the traced operations that they call, and their deferred checks."""
