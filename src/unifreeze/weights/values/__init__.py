"""Reading, assembling and placing values, a tile at a time."""
