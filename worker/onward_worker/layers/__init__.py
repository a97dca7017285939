"""The modules that model families are assembled from."""
