"""Prints the constants and structs of the ctypes example, in the form of layout.txt."""

import ctypes
import re

import binding

for name, value in vars(binding).items():
    if isinstance(value, int):
        print(f"VOLTAIC_{name} = {value}")
for struct in ctypes.Structure.__subclasses__():
    if struct.__module__ == binding.__name__:
        c_name = "voltaic" + re.sub("[A-Z]", r"_\g<0>", struct.__name__).lower()
        print(f"{c_name}: {ctypes.sizeof(struct)} bytes")
        for name, *_ in struct._fields_:
            field = getattr(struct, name)
            print(f"{c_name}.{name}: {field.size} bytes at {field.offset}")
