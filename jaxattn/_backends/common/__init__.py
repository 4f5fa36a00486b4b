"""The code that back ends share. They never import each other."""
