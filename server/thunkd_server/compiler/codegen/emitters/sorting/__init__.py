"""Sort and top-k. Both sort items (packed key and index pairs) of a row, then gather the elements in that order."""
