# The paper gives no recipe, so this is that of RCAN, on which CAN is built.
extends: rcan_x4
model: {name: CAN}
