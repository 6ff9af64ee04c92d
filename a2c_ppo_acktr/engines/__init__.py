"""Runs readable tensor code fast: records it once, and replays it as machine code or a CUDA graph.

Start reading at ``jit.py``.
"""
