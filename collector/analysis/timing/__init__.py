"""How long steps take, and where their time goes."""
