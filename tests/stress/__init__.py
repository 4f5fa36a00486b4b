"""Random calls and repeated calls of every op. docs/stress-tests.md says how to run them at length."""
