site_name: netkiln
site_dir: build/site
strict: true
exclude_docs: "*.py*"
validation: {omitted_files: warn, absolute_links: warn, unrecognized_links: warn, anchors: warn}

theme:
  name: material
  # Otherwise each page asks Google for its fonts.
  font: false
  features: [content.code.copy, navigation.sections]

markdown_extensions: [pymdownx.highlight, pymdownx.superfences, {toc: {permalink: true}}]

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            heading_level: 3
            separate_signature: true
            show_root_full_path: false
            show_root_heading: true
            show_source: false

nav:
  - index.md
  - Tutorials:
      - tutorials/raspberry-pi.md
      - tutorials/browser.md
      - tutorials/microcontroller.md
  - Guides:
      - Bring a model:
          - guides/onnx.md
          - guides/tensorflow.md
          - guides/running.md
          - guides/cuda.md
      - Train:
          - guides/training.md
          - guides/detection.md
          - guides/distillation.md
      - Shrink:
          - guides/int8.md
          - guides/fp16.md
          - guides/bf16.md
          - guides/quantization-aware.md
          - guides/pruning.md
      - Compile and ship:
          - guides/generated-c.md
          - guides/frames.md
          - guides/packages.md
          - guides/microcontrollers.md
          - guides/web.md
          - guides/ros2.md
      - Find a fault:
          - guides/wrong-results.md
          - guides/checking.md
          - guides/inspect.md
          - guides/profile.md
  - Reference:
      - reference/commands.md
      - reference/python.md
      - reference/api.md
      - reference/cards.md
      - reference/tasks.md
      - reference/detectors.md
      - reference/data.md
      - reference/recipes.md
      - reference/zoo.md
      - reference/operators.md
      - reference/targets.md
      - reference/limits.md
      - performance.md
      - architecture.md
  - Coming from an older tool:
      - older-tools/darknet.md
      - older-tools/darknet-training.md
      - older-tools/darknet-commands.md
      - older-tools/caffe.md
      - older-tools/caffe-commands.md
      - older-tools/n2d2.md
      - older-tools/bonnet.md
      - older-tools/bonnet-commands.md
      - older-tools/ncsdk.md
