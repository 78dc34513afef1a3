"""Runs programs.

`programs/` holds what all runs share, and `context` the memory that one run uses. The `executor`
takes any run through its segments, and `replay` bypasses it where one program is the whole run.
"""
