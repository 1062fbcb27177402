site_name: hessboost_jax
strict: true
theme: readthedocs
nav:
  - A first model: index.md
  - Training:
      - training.md
      - autofit.md
      - data.md
      - frames.md
      - objectives.md
      - uncertainty.md
      - survival.md
      - settings.md
      - checkpoints.md
  - Research:
      - sweeps.md
      - losses.md
      - between-rounds.md
      - layers.md
      - soft-splits.md
      - ensembles.md
  - Other tools:
      - from-lightgbm-and-xgboost.md
      - scikit-learn.md
      - explaining.md
  - Devices:
      - cpu.md
      - gpus.md
      - many-devices.md
      - metal.md
      - precision.md
      - start-up.md
  - Reference:
      - api.md
      - upgrading.md
      - file-format.md
      - benchmarks.md
  - The code:
      - architecture.md
      - glossary.md
      - extending.md
validation:
  omitted_files: warn
  anchors: warn
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            heading_level: 3
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            show_bases: false
            members_order: source
            docstring_options: {warnings: false}
