"""Reading a bundle's weights back and holding every row to the source, since no prompt touches them all."""
