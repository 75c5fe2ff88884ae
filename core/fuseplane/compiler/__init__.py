"""From a model's description to a program of bound kernels: trace, select, rewrite, bind."""
