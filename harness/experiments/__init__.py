"""From what a user asks for to finished runs: options, plans, grids and studies."""
