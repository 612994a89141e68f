# The bundled model mini-photo: mini-clean, fine-tuned mostly on JPEG inputs. See docs/shipped.md.
extends: mini_start_x4
model: null # Taken from finetune.source.
finetune: {source: mini-clean}
degradation:
  name: Pipeline
  margin: 2
  stages:
    - Shrink
    - name: OneOf
      weights: [2, 1, 1]
      options:
        - {name: JPEG, quality: [50, 98]}
        - {name: JPEG, quality: [70, 98], subsampling: "4:4:4"}
        - []
optimizer: {learning_rate: 1.5e-3}
steps: 1200
