"""What back ends share. They never import each other."""
