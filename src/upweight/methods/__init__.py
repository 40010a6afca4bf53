"""One small file for each method. A `Method` at the top level of a file here is registered."""
