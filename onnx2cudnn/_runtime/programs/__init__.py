"""What is compiled for a model, shared by all its runs: which program each shape gets, and when."""
