"""From a file to `Example`s."""
