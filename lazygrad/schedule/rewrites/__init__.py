"""The passes that turn a graph into a simpler graph, before it is lowered."""
