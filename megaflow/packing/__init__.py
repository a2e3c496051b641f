"""Find what rows share, and deal them into ranks and micro-batches of even cost."""
