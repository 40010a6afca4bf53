"""Files to rows, one module a format. Nothing here knows what a row means."""
