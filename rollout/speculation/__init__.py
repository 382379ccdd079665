"""Speculative decoding with the MTP head. It changes the time that sampling takes, and no sample."""
