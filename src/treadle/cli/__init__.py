"""The `treadle` command. Its commands and options are public; this package's names are not."""
