"""Works out what a read computes: which pending calls run, in which segments, and which values are stored."""
