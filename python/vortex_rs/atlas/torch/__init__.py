"""An atlas inside a model. `Atlas.to_torch` and `Atlas.splice` lead here."""
