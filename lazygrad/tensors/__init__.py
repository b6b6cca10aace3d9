"""The tensor: its operations, views and mutation, and its gradient history."""
