"""The one loop, its optimizer, its checkpoints and the run folder."""
