"""All that a method's author must read: the interface, stages, recipes, roles and the registry."""
