site_name: fused-optim
docs_dir: site  # links to the pages, so that the links between them work here as they do in the repository
site_dir: build/site
strict: true
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false  # so that no page calls another host
  features: [content.code.copy, navigation.sections]

markdown_extensions:
  - pymdownx.superfences
  - toc:
      permalink: true
      slugify: !!python/object/apply:pymdownx.slugs.slugify {kwds: {case: lower}}  # GitHub's anchors

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            force_inspection: true  # signatures and docstrings get their keyword options at import
            filters: ["!^_"]
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_full_path: false
            show_root_heading: true
            show_source: false

nav:
  - Home: README.md
  - docs/contents.md
  - Start:
      - docs/install.md
      - docs/tutorial.md
      - docs/muon.md
      - docs/examples.md
  - Guides:
      - docs/hyperparameters.md
      - docs/recipes.md
      - docs/groups.md
      - docs/optimizers.md
      - docs/lora.md
      - docs/mup.md
      - docs/schedules.md
      - docs/precision.md
      - docs/memory.md
      - docs/sharding.md
      - docs/monitoring.md
      - docs/checkpoints.md
      - docs/algorithms.md
      - docs/fuse.md
      - docs/gpus.md
      - docs/migrating.md
  - Integrations:
      - docs/trainers.md
      - docs/accelerate.md
      - docs/lightning.md
      - docs/hydra.md
      - docs/stacks.md
      - docs/trl.md
      - docs/llama_factory.md
      - docs/axolotl.md
      - docs/swift.md
      - docs/timm.md
      - docs/frameworks.md
      - docs/megatron.md
      - docs/verl.md
      - docs/veomni.md
      - docs/torchtitan.md
      - docs/nanotron.md
      - docs/deepspeed.md
      - docs/torchao.md
  - docs/troubleshooting.md
  - Reference:
      - docs/api.md
      - docs/defaults.md
      - docs/checkpoint_format.md
      - docs/performance.md
      - docs/limits.md
      - docs/upgrading.md
      - CHANGELOG.md
  - Internals:
      - docs/architecture.md
      - docs/newton_schulz.md
      - docs/extending.md
      - CONTRIBUTING.md
