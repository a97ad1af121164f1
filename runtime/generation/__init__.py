"""From a prompt to tokens: the loop, sampling, speculation and the reuse of prefixes."""
