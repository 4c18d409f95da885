"""Parts of Python's library, written in Python so that they are captured like the user's code."""
