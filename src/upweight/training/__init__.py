"""The one loop, its optimizer, its checkpoints and the run folder.

Only the loader and the loss differ between methods. At each step:

1. `loop.py` asks the source's `Loader` for an `Update`, whose items are `Experience`s.
2. `gradient.py` divides it among processes and micro-batches.
3. `learner.py` turns each of those into a `Batch` by a forward pass.
4. The method's loss turns that into a sum, which is divided by a count over the whole update.
5. The optimizer steps, and a row of metrics is logged. Now and then the loop validates and saves.
"""
