"""Random calls and repeated calls of every op. docs/internals/testing.md says how to run them at length."""
