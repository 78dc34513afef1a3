"""Recognises larger ops, and folds their neighbours into weights."""
