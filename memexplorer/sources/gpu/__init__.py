"""One file for each library that allocates on a GPU. source.py says what each has to answer."""
