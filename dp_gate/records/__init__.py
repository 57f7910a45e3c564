"""Keyed pseudonyms and UTC days for rows, and the cohorts that they belong to."""
