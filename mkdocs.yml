site_name: mldevices
site_description: Put any data on any device.
theme: readthedocs
strict: true
validation:
  omitted_files: warn
  anchors: warn
markdown_extensions: [tables, pymdownx.superfences, {toc: {permalink: true}}]
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            heading_level: 3
            filters: ["!^_"]
nav:
  - Quick start: index.md
  - Jobs:
      - Train in torch: torch.md
      - Fine-tune and serve a Hugging Face model: hugging-face.md
      - Shard in JAX: jax.md
      - Write a function for any array library: any-library.md
      - Test GPU code with no GPU: simulator.md
  - Reference:
      - Choosing a device: devices.md
      - What moves: what-moves.md
      - Other packages: packages.md
      - Dtypes and libraries: dtypes.md
      - Models and optimizers: training.md
      - Big models and checkpoints: checkpoints.md
      - Loaders: loaders.md
      - CUDA and ROCm: cuda.md
      - Many devices: many-devices.md
      - Your own types and libraries: library-authors.md
      - What changes in your process: process.md
      - API: api.md
  - Help:
      - Coming from other tools: migrating.md
      - Troubleshooting: troubleshooting.md
      - Support: support.md
      - Benchmarks: benchmarks.md
