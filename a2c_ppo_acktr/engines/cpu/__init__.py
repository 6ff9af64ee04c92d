"""The compiler, which turns a tape into machine code for this processor.

``program.py`` runs its passes in this order:

1. ``lower.py`` turns torch's operations into a few kinds of statement on strided memory.
2. ``fuse.py`` groups the statements that can share a loop into kernels.
3. ``tile.py`` cuts large kernels into pieces that fit the cache.
4. ``schedule.py`` deals the pieces out to threads.
5. ``place.py`` packs the temporary buffers into one block.
6. ``emit.py`` writes each kernel as LLVM IR, which ``machine.py`` compiles.

Only the last pass knows the processor, and only the fourth the number of threads. Neither can
change the order of a sum, so neither can change a bit of the result.
"""
