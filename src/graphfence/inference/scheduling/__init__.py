"""Plans each step: which sequences run, and in which pages. It never imports torch."""
