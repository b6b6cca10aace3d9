"""The function transforms that `func` publishes and `autograd.functional` builds on."""
