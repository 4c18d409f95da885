"""The native dispatcher, which makes a repeat call without running Python.

A *guard program* is bytecode for one specialisation. For `fast(x)` that returns a new array:

    returns, lacks_bits      nothing is being captured, and the settings are as they were
    arguments, array, ...    the guards, any of which may give up and let the next program try
    commit                   the call is this program's
    empty, run, settle       allocate the result, run the compiled code, and see to its exception

`guard_program.py` assembles one, `opcodes.py` has the native code of each kind of instruction, and
`machine.py` interprets them. That code is the same for every function, so it is compiled once.
"""
