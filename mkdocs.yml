site_name: Cambium
site_description: Continual learning for image classifiers
use_directory_urls: false # so that the built site also opens from a disk

theme:
  name: readthedocs
  highlightjs: false # it would be fetched from elsewhere

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            heading_level: 3
            members_order: source
            show_bases: false
            show_root_full_path: false
            show_root_heading: true
            show_signature_annotations: true
            show_source: false
            separate_signature: true
            filters: ["!^_"]

markdown_extensions:
  - pymdownx.superfences
  - toc: { permalink: true }

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

nav:
  - index.md
  - installing.md
  - Guides:
      - Comparing methods: guide-research.md
      - Coming from PILOT: pilot.md
      - A shop: guide-shop.md
      - Your own classifier: guide-classifier.md
      - Several sites: guide-sites.md
      - Streams: streams.md
  - Methods: [choosing.md, methods.md, methods-recent.md, extending.md]
  - Experiments: [running.md, sweeps.md, reports.md, metrics.md, ultrametric.md, rl.md]
  - Reference:
      - service.md
      - models.md
      - data.md
      - backbones.md
      - formats.md
      - api.md
      - architecture.md
      - decisions.md
      - glossary.md
  - Figures: [results.md, reproductions.md, speed.md]
