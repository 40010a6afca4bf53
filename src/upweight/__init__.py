"""Fine-tune language models on rewards."""

__version__ = "0.1.0"
