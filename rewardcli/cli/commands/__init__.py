"""Each command has a file here. It turns flags into values, calls a service and shows the result.

A report that is longer than one table is laid out in `render/`, under the command's name.
"""
