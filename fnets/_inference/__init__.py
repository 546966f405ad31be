"""A trained model and what it answers with. Training and export both build on this, and it knows neither."""
