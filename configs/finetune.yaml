# Adapts a downloaded model to your photos: jaxsr train finetune --data DIR
# A shorter version of Real-ESRGAN's recipe. finetune.source is any model that jaxsr loads.
extends: real_esrgan_x4
model: null # Taken from finetune.source.
finetune: {source: realesrgan-x4plus}
discriminator: {source: realesrgan-x4plus-netd}
data: {batch_size: 8}
steps: 10000
val_every: 500
save_every: 500
