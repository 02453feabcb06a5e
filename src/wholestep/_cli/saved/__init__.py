"""Models that `wholestep train` has saved: what their files say of them, and building them again."""
