"""The one meter: it screens, reserves for and prices a model request, whoever sends it."""
