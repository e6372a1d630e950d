"""`--keep-last`: old detail is folded into statistics, and then removed."""
