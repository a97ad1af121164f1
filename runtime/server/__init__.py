"""OpenAI's and Anthropic's APIs for one loaded model."""
