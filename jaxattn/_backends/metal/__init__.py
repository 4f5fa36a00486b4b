"""The Metal back end, which runs on the CPU platform of a Mac with Apple silicon."""
