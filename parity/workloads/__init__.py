"""What every backend is given: recipes, data, tokens, models and optimizers. No training loop lives here."""
