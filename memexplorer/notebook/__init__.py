"""IPython and Jupyter: magics, cell events and the editor bridge."""
