"""Between files and transformers models: finding, loading and saving them."""
