"""Users' images: their spellings, their decoding and where their bytes are kept. It may import `rl.vision`."""
