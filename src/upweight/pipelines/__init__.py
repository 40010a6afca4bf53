"""What a user asks for, wired together from the other packages."""
