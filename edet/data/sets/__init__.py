"""Data sets that edet reads but cannot download. Each module here is one, and its file name is its NAME.

A module defines `read_split(name, split, root)`, which is given `NAME:SPLIT`, SPLIT and `EDET_DATA`; `SPLITS`; and
`HOW_TO_GET`, which is shown when a file is missing, with `{root}` filled in.
"""
