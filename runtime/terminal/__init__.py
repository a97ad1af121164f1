"""What the commands share: their options, the keyboard and the screen."""
