"""Imitation: the discriminator's reward, cloning and demonstrations."""
