"""Rated answers as good or bad ones, without the ratings that the others put in doubt."""
