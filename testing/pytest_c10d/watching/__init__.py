"""Diagnoses processes that are not pytest ranks, from their traces alone."""
