"""Runs inside a training process, on torch's own hooks, and writes a trace.

It is copied into other environments under another name, so its imports are relative, it runs on Python 3.9, and it
needs only torch and xxhash.
"""
