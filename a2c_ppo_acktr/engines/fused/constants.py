"""All that the kernels take from the rest of the package. The cache is keyed on these values."""

from a2c_ppo_acktr.algo import optimiser
from a2c_ppo_acktr.maths import distributions, moments
from a2c_ppo_acktr.transport import packet

BETA1, BETA2 = optimiser.ADAM_BETAS
LOG_SQRT_TWO_PI, MASKED_LOGIT = distributions.LOG_SQRT_TWO_PI, distributions.MASKED_LOGIT
ADVANTAGE_EPSILON, VARIANCE_EPSILON = moments.ADVANTAGE_EPSILON, moments.VARIANCE_EPSILON
NORMALISED_LIMIT = moments.NORMALISED_LIMIT
# Columns of ``Rollout.flags``, and of ``Rollout.floats``.
TERMINATED, TRUNCATED = packet.HEADER_OFFSETS["terminated"], packet.HEADER_OFFSETS["truncated"]
FIRST, LIVE = packet.HEADER_OFFSETS["first"], packet.HEADER_OFFSETS["live"]
MASK = packet.HEADER.size
REWARD = packet.HEADER_OFFSETS["reward"] // 4
