"""Messages as each API and library spells them, read into one form."""
