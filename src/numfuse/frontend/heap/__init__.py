"""Lists and objects that are held by reference at run time: see `pools.py`."""
