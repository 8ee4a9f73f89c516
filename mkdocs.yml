site_name: Shardline
docs_dir: build/manual # `make site` gathers the pages there, with the files that they link to.
site_dir: build/site
use_directory_urls: false # So that the pages also link to each other on a disk.
strict: true
validation:
  anchors: warn
  omitted_files: warn
  unrecognized_links: warn

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections, navigation.footer]

markdown_extensions:
  - pymdownx.superfences
  - toc:
      permalink: true

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            filters: ["!^_"]
            heading_level: 3
            members_order: source
            show_if_no_docstring: true
            show_labels: false
            show_root_full_path: false
            show_root_heading: true
            show_signature_annotations: true
            show_source: false

nav:
  - README.md
  - Start:
      - With labelled images: docs/tutorial.md
      - With no labels: docs/no-labels.md
      - With good parts only: docs/inspection.md
      - docs/choosing.md
  - Use:
      - docs/data.md
      - docs/training.md
      - docs/evaluation.md
      - docs/promotion.md
      - docs/serving.md
      - docs/review.md
      - docs/application.md
      - docs/storage.md
      - docs/erasing.md
  - Scale:
      - docs/accelerators.md
      - docs/cloud.md
      - docs/containers.md
  - Reference:
      - docs/commands.md
      - docs/api.md
      - docs/settings.md
      - docs/glossary.md
      - docs/benchmarks.md
      - CHANGELOG.md
  - Develop:
      - docs/architecture.md
      - docs/development.md
