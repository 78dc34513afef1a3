"""Why a generated kernel goes ahead of cuDNN, in the report's words."""

MEMORY_SPEED = (
    "a generated kernel also runs at memory speed, "
    "and cuDNN would take about a second to compile it"
)
QUICKER_ON_HOPPER = "on Hopper a generated kernel is nearly always quicker"
EIGHT_BITS = "8-bit products run on generated kernels unless cuDNN is preferred"
