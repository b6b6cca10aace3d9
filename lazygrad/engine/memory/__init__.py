"""Ways to do with less memory: rematerialization, offloading, and rolling back work that does not fit."""
