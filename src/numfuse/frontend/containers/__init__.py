"""Lists, dicts, sets, text and trees whose contents are known only at run time."""
