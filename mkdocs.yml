site_name: unifreeze
site_description: Freeze and fine-tune Haiku, Flax, Equinox and PyTorch models with one line.
theme:
  font: false
markdown_extensions:
  - tables
  - toc:
      permalink: true
  - pymdownx.highlight
  - pymdownx.superfences
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            show_bases: false
            heading_level: 3
nav:
  - Quick start: index.md
  - Recipes: recipes.md
  - The spec language: spec.md
  - PyTorch: pytorch.md
  - Coming from elsewhere: coming-from.md
  - Training:
      - halves.md
      - lora.md
      - optimizers.md
      - stages.md
      - changing-the-spec.md
      - batchnorm.md
      - precision.md
      - sharding.md
      - other-libraries.md
  - Seeing what a spec does:
      - diagnose.md
      - watching.md
  - Weights and settings:
      - weights.md
      - converting.md
      - porting.md
      - dialects.md
      - cli.md
  - Speed and memory:
      - performance.md
      - slices.md
      - precompute.md
      - measurements.md
  - limits.md
  - API: api.md
  - Extending:
      - backends.md
      - architecture.md
