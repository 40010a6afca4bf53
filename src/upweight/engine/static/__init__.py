"""The decoder with fixed shapes, whose step a CUDA graph can replay."""
