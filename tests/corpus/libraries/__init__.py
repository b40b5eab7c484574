"""One module of entries for each library, under the name that the library has on PyPI."""
