"""Operators that reduce each row and then rewrite it: softmax, the norms and cross entropy."""
