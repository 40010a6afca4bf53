"""One small file for each method. A `Method` at the top level of a file here is registered.

A new one needs a test on hand-worked values in tests/losses/, and a line in
tests/methods/test_learning.py. Other code names a method only in advice to the user.
"""
