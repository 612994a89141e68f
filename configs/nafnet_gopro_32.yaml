# Chen et al., ECCV 2022. Published on GoPro's pairs of blurred and sharp frames:
# give the sharp ones as data.train and the blurred ones as data.train_lr.
extends: nafnet_sidd_32
model: {preset: gopro-32}
data: {flip: true, rotate: true}
degradation: {name: Deblurring} # Not in the paper: for unpaired images.
optimizer: {weight_decay: 1e-3}
