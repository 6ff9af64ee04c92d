"""Traces the readable acting and update step, and runs them as compiled C++."""
