"""Routines: the primitives that bring their own formula and their own templates. Each has a file here."""
