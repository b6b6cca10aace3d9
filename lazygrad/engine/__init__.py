"""Records calls, decides when to run them, and turns them into cached plans."""
