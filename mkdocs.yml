site_name: fusestep
site_description: Every PyTorch optimizer, fused.
# `make docs` copies the pages here, in the repository's own layout, so that links work in both.
docs_dir: build/pages
site_dir: build/site
use_directory_urls: false
strict: true
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false
  palette: {primary: deep orange, accent: deep orange}
  features: [navigation.sections, navigation.footer, content.code.copy, search.highlight, toc.follow]

extra_css: [docs/site.css]

markdown_extensions:
  - tables
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: {permalink: true, toc_depth: 3}

plugins:
  - search:
      separator: '[\s\-_.,()]+'
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            heading_level: 3
            members: false
            show_root_heading: true
            show_root_full_path: true
            show_source: false
            show_bases: false
            show_labels: false
            show_overloads: false
            separate_signature: true
            merge_init_into_class: true
            members_order: source
            line_length: 90
            docstring_section_style: list
            docstring_options: {warn_missing_types: false, returns_named_value: false, returns_multiple_items: false}
            filters: ["!^_"]

nav:
  - Home: README.md
  - Guides:
      - Get started: docs/guides/choose-an-optimizer.md
      - Fine-tune in less memory: docs/guides/fine-tune-hugging-face.md
      - Replace bitsandbytes: docs/guides/replace-bitsandbytes.md
      - Mixed precision: docs/guides/mixed-precision.md
      - Gradient clipping and accumulation: docs/guides/gradient-clipping.md
      - EMA: docs/guides/ema.md
      - Multi-GPU: docs/guides/multi-gpu.md
      - Save and resume: docs/guides/save-and-resume.md
      - NaN loss and loss spikes: docs/guides/divergence.md
      - Lightning and accelerate: docs/guides/lightning-and-accelerate.md
      - Write an optimizer: docs/guides/write-an-optimizer.md
      - Troubleshooting and FAQ: docs/guides/troubleshooting.md
  - API reference:
      - Optimizers: docs/api/optimizers.md
      - Common options and methods: docs/api/options.md
      - Functions and AMP: docs/api/functions.md
      - Integrations: docs/api/integrations.md
      - Custom optimizers: docs/api/rule.md
  - In detail:
      - All optimizers: docs/reference/optimizers.md
      - Muon, SOAP and Kron: docs/reference/matrix-optimizers.md
      - GaLore and APOLLO: docs/reference/low-rank.md
      - Weight and state formats: docs/reference/formats.md
      - Peak memory and CPU offload: docs/reference/memory.md
      - Stepping in backward: docs/reference/step-in-backward.md
      - Checkpoints: docs/reference/checkpoints.md
      - Loss scaler and decorate: docs/reference/amp.md
      - Distributed training: docs/reference/distributed.md
      - Hugging Face Trainer: docs/reference/trainer.md
      - Run a program unchanged: docs/reference/run.md
      - Hydra, timm, apex and others: docs/reference/migrating.md
      - The rule language: docs/reference/rules.md
      - GPUs: docs/reference/gpu.md
      - MPS, NPU and other devices: docs/reference/other-devices.md
      - Platforms: docs/reference/platforms.md
  - The project:
      - Benchmarks: docs/benchmarks.md
      - Training quality: docs/quality.md
      - Changelog: CHANGELOG.md
      - Contributing: CONTRIBUTING.md
      - Architecture: docs/architecture.md
