"""LLVM emission that every native target shares."""
