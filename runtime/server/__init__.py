"""An OpenAI-compatible endpoint for one loaded model."""
