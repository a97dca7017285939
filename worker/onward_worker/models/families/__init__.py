"""One file for each family. A class that names its `architectures` is found by itself."""
