"""Values that are taken whole."""


class Atom:
    """A base for immutable, hashable values with no arrays. Trees take them as leaves, and plans key on their value."""
