"""Speculative decoding: guess a sequence's next tokens cheaply, and check them all in one step.

The step samples at every guessed position, with the randomness that the position would have had anyway. Its own tokens
are kept for as long as they match the guesses. So the guesses decide how many tokens a step gives, and never which.
"""
