"""All that samestep takes from other libraries beyond their public names: one module for each library.

tests/compat has a test for each name here, and fails if a private name is used anywhere else.
"""
