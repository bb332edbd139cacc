# `make docs` builds this into site/. The pages load nothing from the internet.
site_name: ecore
site_description: Replay buffers and episodic memories for reinforcement learning
strict: true
use_directory_urls: false  # So that the site also opens from a folder, with no server.

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.footer, navigation.sections, toc.follow]
extra_css: [site.css]

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - tables
  - toc: {permalink: true, toc_depth: 3}

hooks: [scripts/docs_hooks.py]

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            extensions: [griffe_sphinx, scripts/docs_docstrings.py]
            filters: ["!^_"]
            inherited_members: true
            members_order: alphabetical
            group_by_category: false
            merge_init_into_class: true
            separate_signature: true
            line_length: 1000  # The browser wraps signatures.
            show_labels: false
            show_overloads: false
            show_bases: false
            show_root_full_path: false
            show_source: false
            show_attribute_values: false
            show_root_toc_entry: false
            show_symbol_type_heading: true
            heading_level: 2

nav:
  - Overview: index.md
  - getting-started.md
  - Replay:
      - guide/replay.md
      - Recipes: guide/recipes.md
      - guide/nearest.md
      - guide/datasets.md
      - guide/scaling.md
      - guide/segment-trees.md
  - Episodic memory:
      - guide/episodic.md
      - guide/graph.md
      - guide/backends.md
      - guide/plugins.md
  - Every buffer and memory:
      - guide/files.md
  - With other libraries:
      - guide/frameworks.md
      - guide/ray.md
      - guide/migrating.md
  - Results:
      - benchmarks.md
      - experiments.md
  - Reference:
      - reference/glossary.md
      - API:
          - reference/api/ecore.md
          - reference/api/replay.md
          - reference/api/episodic.md
          - reference/api/backends.md
          - reference/api/compat.md
          - reference/api/sb3.md
          - reference/api/torch.md
          - reference/api/torchrl.md
          - reference/api/ray.md
          - reference/api/minari.md
      - reference/file-format.md
  - Internals:
      - internals/architecture.md
      - internals/kdtree.md
      - internals/gpu.md
      - internals/portability.md
