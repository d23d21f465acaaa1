"""Tabular regression and classification: predicting a target from the other columns of its row."""
