"""Keeps copies of a folder on other hosts in step with the folder itself.

`synchroniser` is the way in. It compares manifests (`records`), moves the bytes (`transfer`), and
decides where a result lands when its path has changed on both sides (`conflicts`).
"""
