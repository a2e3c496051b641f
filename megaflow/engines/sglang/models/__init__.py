"""Named to SGLang as its package of models, which spares it from importing all of its own."""
