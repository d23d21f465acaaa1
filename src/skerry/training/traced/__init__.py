"""The traced back end, which records one owner's gradient and replays it for a group of owners.

It depends on private PyTorch APIs, and only `training.backend_selection` imports it.
"""
