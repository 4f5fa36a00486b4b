"""Assembles a kernel's source, and hands plans to the C++ handler."""
