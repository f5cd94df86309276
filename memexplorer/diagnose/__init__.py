"""One module per question: who holds it, and what is wrong."""
