"""Diagnoses processes that are no pytest ranks, from their traces alone."""
