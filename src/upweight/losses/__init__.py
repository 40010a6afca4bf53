"""Pure tensor functions.

Those that `methods/` imports use only a tensor's own methods. So flags can be listed and checked
without the seconds that importing torch takes.
"""
